"""What several commands take and do."""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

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
    from paceline.net.address import split_address

    try:
        split_address(address)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


class _Output(io.FileIO):
    """An output that drops what it cannot write."""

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
    # The event loop shares the GIL with a busy model thread, and must not wait long.
    sys.setswitchinterval(0.0005)
