"""Keeps child processes from outliving their parent, however it dies."""

import contextlib
import functools
import os
import signal
import sys
import threading
from typing import Any

import psutil

PACELINE = sys.executable, "-P", "-u", "-m", "paceline"
"""This command runs Paceline in a child, without importing from the working directory."""
_LIFELINE = "PACELINE_LIFELINE_FD"


@functools.cache
def _lifeline() -> int:
    # The writing end is never closed, so a reader sees the end only when this process is gone.
    return os.pipe()[0]


def tied_to_this_process(env: dict[str, str] | None = None) -> dict[str, Any]:
    """Returns the Popen arguments for a child that calls `die_with_parent`."""
    env = {**os.environ, **(env or {}), _LIFELINE: str(_lifeline())}
    # In a session of its own, a child gets no Ctrl-C, and its process group names all it starts.
    return {"env": env, "pass_fds": [_lifeline()], "start_new_session": True}


def die_with_parent() -> None:
    """Kills this process's tree when its parent ends, if that used `tied_to_this_process`."""
    if not (descriptor := os.environ.pop(_LIFELINE, "")):
        return

    def watch() -> None:
        os.read(int(descriptor), 1)
        kill_tree(os.getpid())

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def stop_signals() -> list[signal.Signals]:
    """Returns the signals that ask a run to stop. Under nohup, SIGHUP is not among them."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, *hang_up]


def kill_tree(leader: int) -> None:
    """Kills a process that leads its group, the rest of the group, and all its descendants."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(leader).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
