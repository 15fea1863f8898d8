"""Defines the commands that work on a run's results: `eval`, `export`, `report` and `view`."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from paceline.cli.common import loadable


def evaluate(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE] [a.b=value]...",
            help="A config, a run folder or a checkpoint, and settings that replace its own.",
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="A name, a folder or a checkpoint.")] = None,
    data: Annotated[str | None, typer.Option(help="The prompts: data.eval.")] = None,
    reward: Annotated[str | None, typer.Option(help="As in a config.")] = None,
    samples: Annotated[int | None, typer.Option(help="For each prompt: eval.samples.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new JSONL file of completions.")] = None,
) -> None:
    """Score a model on held-out prompts: mean reward and pass@k, as JSON."""
    from paceline.errors import PacelineError
    from paceline.launch import evaluation
    from paceline.storage import writing

    rest = list(arguments or [])
    source = Path(rest.pop(0)) if rest and ("=" not in rest[0] or Path(rest[0]).exists()) else None
    flags = {"model.name": model, "data.eval": data, "reward": reward, "eval.samples": samples}
    overrides = rest + [f"{key}={value}" for key, value in flags.items() if value is not None]
    if output and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise PacelineError(f"--output: cannot write a file at {output}")
    if output and output.is_file() and output.stat().st_size:
        raise PacelineError(f"--output: {output} is there already")
    with tempfile.TemporaryDirectory(prefix="paceline-eval-") as scratch:
        settings = evaluation.settings_of(source, overrides, Path(scratch))
        settings["model.name"] = loadable(settings["model.name"], Path(scratch, "model"))
        folder = evaluation.run(settings, Path(scratch))
        (metrics,) = folder.read_metrics()
        print(json.dumps(metrics, indent=1))
        if output:
            with writing(output):
                shutil.copyfile(folder.rollouts, output)


def export(
    checkpoint: Annotated[Path, typer.Argument(help="Or a run folder, for its newest.")],
    out: Annotated[Path, typer.Argument(help="A folder that is new or empty.")],
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        typer.Option(help="Default: the run's model.dtype, or float32 if that was auto."),
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Of a LoRA run: write the adapter alone, for peft.")
    ] = False,
    base: Annotated[str | None, typer.Option(help="The run's initial model, if it moved.")] = None,
) -> None:
    """Write a checkpoint's weights as a folder that Transformers and vLLM load."""
    from paceline.config.load import read_settings
    from trainer_svc.checkpoint.export import export

    name = base and read_settings(None, [f"model.name={base}"])["model.name"]
    changes = {key: value for key, value in (("dtype", dtype), ("name", name)) if value}
    print(f"Exported {export(checkpoint, out, adapter=adapter, **changes)} to {out}")


def report(
    run: Annotated[Path, typer.Argument(help="A run folder, finished or not.")],
    output: Annotated[Path | None, typer.Option(help="Default: report.html in RUN.")] = None,
) -> None:
    """Write one HTML page about a run: its charts, its bottleneck and some completions."""
    from paceline.errors import PacelineError
    from paceline.report.page import render
    from paceline.run_folder import RunFolder
    from paceline.storage import writing

    folder = RunFolder(run)
    path = output or folder.report
    if path.suffix not in (".html", ".htm") and path.is_file() and path.stat().st_size:
        raise PacelineError(f"--output: {path} is there already, and is no HTML page")
    page = render(folder)
    with writing(path):
        path.write_text(page, "utf-8", errors="replace")
    print(f"Wrote {path}")


def view(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")
    ],
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8765,
) -> None:
    """Browse runs' rollouts and curves in a browser. PACELINE_API_KEY, if set, is the password."""
    import uvloop

    from paceline.net.auth import api_key
    from paceline.view.app import App, serve
    from paceline.view.run import open_runs

    host = host.strip("[]")
    uvloop.run(serve(App(open_runs(runs), api_key(host)), host, port))
