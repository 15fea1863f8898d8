"""`paceline eval`."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer()


class _Warnings:
    """Shows the launcher's messages on stderr, so that the result alone goes to stdout."""

    def say(self, text: str) -> None:
        print(text, file=sys.stderr)

    def refresh(self, status: object) -> None:
        pass


@app.command("eval")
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
    from paceline.cli.weights import loadable
    from paceline.errors import PacelineError
    from paceline.launch import evaluation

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
        folder = evaluation.run(settings, Path(scratch), _Warnings())
        (metrics,) = folder.read_metrics()
        print(json.dumps(metrics, indent=1))
        if output:
            try:
                shutil.copyfile(folder.rollouts, output)
            except OSError as error:
                raise PacelineError(f"cannot write {output}: {error.strerror}") from None
