"""The `paceline` command. Each subcommand imports what it needs when it runs."""

import os
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import Annotated, Literal

import typer

app = typer.Typer(
    help="Asynchronous GRPO for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[a.b=value]...", help="Settings that replace its own."),
]

STOPPED = 75
"""The exit status of a run that a signal stopped: EX_TEMPFAIL, as it can be resumed."""


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run a trainer and its replicas on this machine."""
    from paceline.cli.launcher import launch

    launch(config, overrides or [])


@app.command()
def trainer(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run the trainer service alone. It waits for replicas."""
    import uvloop

    from paceline.config import load_config
    from trainer_svc.main import serve

    _become_service()
    uvloop.new_event_loop().run_until_complete(serve(load_config(config, overrides or [])))


@app.command()
def rollout(
    trainer: Annotated[str, typer.Option(metavar="HOST:PORT", help="The trainer's address.")],
    name: Annotated[str | None, typer.Option(help="For logs and status.")] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Default: a free port on the route to the trainer."),
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST", help="Where the trainer reaches this replica.")
    ] = None,
    transport: Annotated[
        Literal["auto", "nccl", "gloo", "ipc", "grpc"] | None,
        typer.Option(help="Replaces the run's refit.transport, for this replica."),
    ] = None,
    shared_gpu: Annotated[
        bool, typer.Option("--shared-gpu", help="Leave room for later replicas on this GPU.")
    ] = False,
    patience: Annotated[
        float, typer.Option(min=1, help="Seconds to wait for a trainer that does not answer.")
    ] = 600,
) -> None:
    """Run one replica. The trainer tells it everything else."""
    import uvloop

    from paceline.address import split_address

    for address in filter(None, [trainer or "''", listen]):
        try:
            split_address(address)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
    _become_service()
    from rollout_svc.replica import Options, serve

    name = name or f"{socket.gethostname()}-{os.getpid()}"
    options = Options(trainer, name, listen, advertise, transport or "", shared_gpu, patience)
    uvloop.new_event_loop().run_until_complete(serve(options))


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check the settings, the data, the reward and the model's name. Trains nothing."""
    from paceline.config import load_config
    from paceline.preflight import preflight

    inputs = preflight(load_config(config, overrides or []))
    print(f"{config} is fine: {len(inputs.train)} prompts, {len(inputs.eval)} held out")


def _become_service() -> None:
    from paceline import logs, processes

    processes.die_with_parent()
    logs.log_to_stderr()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The event loop shares the interpreter with a busy model thread, and must not wait long.
    sys.setswitchinterval(0.0005)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        app()
    except SystemExit as exit:
        status = exit.code if isinstance(exit.code, int) else 1
    except Exception as error:
        status = _report(error)
    sys.stdout.flush()
    sys.stderr.flush()
    # Python would first wait for every thread, and one may be stuck with a dead peer.
    os._exit(status)


def _report(error: Exception) -> int:
    from paceline.errors import PacelineError, Stopped

    if isinstance(error, Stopped):
        print("Stopped. Add run.resume=true to continue.", file=sys.stderr)
        return STOPPED
    if isinstance(error, PacelineError):
        print(f"error: {error}", file=sys.stderr)
    else:
        traceback.print_exception(error)
    return 1
