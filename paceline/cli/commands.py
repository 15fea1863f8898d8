"""Assembles the `paceline` command. Each subcommand imports what it needs when it runs."""

import os
import sys
import traceback

import typer

from paceline.cli import inference, results, services, slurm, status, train

app = typer.Typer(
    help="Asynchronous GRPO for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(train.data)
app.command("eval")(results.evaluate)
app.command()(results.export)
app.command()(train.train)
app.command()(services.trainer)
app.command()(services.rollout)
app.command()(services.node)
app.command()(train.check)
app.command()(inference.generate)
app.command()(inference.serve)
app.command()(status.status)
app.command()(results.report)
app.command()(results.view)
app.command()(slurm.slurm)
_OF_SLURM_JOBS = slurm.free_address, slurm.stop_when_deserted, slurm.live_check
for internal in services.evaluator, services.rank, *_OF_SLURM_JOBS:
    app.command(hidden=True)(internal)


def main() -> None:
    """Sets up the process, runs a command, and turns an error into an exit status."""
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
