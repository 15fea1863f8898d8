"""The `paceline` command. Each subcommand imports what it needs when it runs."""

import itertools
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Annotated, Literal

import typer

from paceline.cli import check, inference, ranks, report, rollout, slurm, status, train
from paceline.cli.common import Overrides

app = typer.Typer(
    help="Asynchronous GRPO for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for commands in train, rollout, ranks, check, inference, status, report, slurm:
    app.add_typer(commands.app)


@app.command()
def data(
    file: Annotated[str, typer.Argument(help="A file, a pattern, hf:owner/name, or a config.")],
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Show only this many.")] = None,
) -> None:
    """Show the rows as they will be read, as JSON lines."""
    from paceline.config.load import read_settings, validated
    from paceline.config.schema import DataConfig
    from paceline.data import each_row

    is_config = file.lower().endswith((".yaml", ".yml"))
    own = [] if is_config else [f"data.train={json.dumps([file], ensure_ascii=False)}"]
    settings = read_settings(Path(file) if is_config else None, [*own, *(overrides or [])])
    own_keys = {key[5:]: value for key, value in settings.items() if key.startswith("data.")}
    reading = validated(DataConfig, own_keys, "data.")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # For `| head`.
    for row in itertools.islice(each_row(reading.train, reading), limit):
        sys.stdout.buffer.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")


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
    from paceline.cli.evaluate import evaluate

    rest = list(arguments or [])
    source = Path(rest.pop(0)) if rest and ("=" not in rest[0] or Path(rest[0]).exists()) else None
    flags = {"model.name": model, "data.eval": data, "reward": reward, "eval.samples": samples}
    evaluate(source, rest + [f"{k}={v}" for k, v in flags.items() if v is not None], output)


@app.command()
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


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # Fewer page faults for large CPU tensors.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else 1
    except Exception as error:
        code = _report(error)
    sys.stdout.flush()
    sys.stderr.flush()
    # Python would first wait for every thread, and one may be stuck with a dead peer.
    os._exit(code)


def _report(error: Exception) -> int:
    from paceline.errors import STOPPED, PacelineError, Stopped

    if isinstance(error, Stopped):
        print("Stopped. Add run.resume=true to continue.", file=sys.stderr)
        return STOPPED
    if isinstance(error, PacelineError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    return 1
