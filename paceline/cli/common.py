"""Holds the arguments and the steps that several commands share."""

import contextlib
import io
import resource
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.net.address import split_address

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[a.b=value]...", help="Settings that replace its own."),
]

MaxBatch = Annotated[int | None, typer.Option(min=1, help="Most completions decoded at once.")]
Rendezvous = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="On this machine, where `paceline node` joins it."),
]


def check_address(address: str) -> None:
    try:
        split_address(address)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def loadable(name: str, scratch: Path) -> str:
    """Returns a run's newest weights, a checkpoint's, or the model as it was named."""
    from paceline.run_folder import RunFolder

    path, run = Path(name), RunFolder(Path(name))
    if not path.is_dir() or (path / "config.json").exists():
        return name
    if run.model_is_newest():
        return str(run.model.absolute())
    if not run.steps_saved() and not (path / "checkpoint.json").exists():
        return name
    from trainer_svc.checkpoint.export import export

    export(path, scratch)
    return str(scratch)


class _Output(io.FileIO):
    """Drops whatever output it cannot write."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def outlive_the_terminal() -> None:
    """Keeps a closed terminal or pipe from ending this process before it has checkpointed."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False)),
            stream.encoding,
            "backslashreplace",
            line_buffering=True,
        )
        for stream in (sys.stdout, sys.stderr)
    )


def become_service() -> None:
    """Sets this process up to log to stderr, and to die with the launcher."""
    from paceline import logs, processes

    processes.die_with_parent()
    logs.log_to_stderr()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Slurm hands on the login node's soft limits. Rank 0 has two sockets for each rank, and
    # InfiniBand locks its buffers.
    for limit in resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    # The event loop shares the GIL with a busy model thread, and must not wait long.
    sys.setswitchinterval(0.0005)
