"""Lets a learner ask the engines on its GPU to wait.

A GPU gives two busy processes half of its time each. When the learner has a backlog, the engine
would spend its half on a few long completions, whose steps cost nearly what a full batch's do.
"""

import contextlib
import socket
import threading
from collections.abc import Iterator

WAIT_SECONDS = 0.1
"""An engine waits no longer than this before each step, so it always makes progress."""
_POLLS = 20
"""A wait looks this many times at whether it is interrupted."""


@contextlib.contextmanager
def claim(gpu: str) -> Iterator[None]:
    """Holds the right of way on the GPU of this UUID, unless another process does."""
    with socket.socket(socket.AF_UNIX) as held:
        with contextlib.suppress(OSError):
            held.bind(_address(gpu))
            held.listen()
        yield


def give_way(gpu: str, interrupt: threading.Event) -> None:
    """Waits while a learner holds the right of way, until it closes its socket or `interrupt`
    is set."""
    with socket.socket(socket.AF_UNIX) as waiting, contextlib.suppress(OSError):
        waiting.settimeout(WAIT_SECONDS / _POLLS)
        waiting.connect(_address(gpu))
        for _ in range(_POLLS):
            with contextlib.suppress(TimeoutError):
                if interrupt.is_set() or not waiting.recv(1):
                    return


def _address(gpu: str) -> str:
    return f"\0paceline-learner-{gpu}"  # A name in no file system, so none is left over.
