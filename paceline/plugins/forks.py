"""Keeps a process that a user's code forked from going on as if it were its parent."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn


@contextlib.contextmanager
def forks_end_here() -> Iterator[None]:
    """Ends any forked child that leaves the block, whether it returns, raises or exits."""
    parent = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != parent:
            _exit(error)
        raise
    if os.getpid() != parent:
        _exit(SystemExit())


def _exit(cause: BaseException) -> NoReturn:
    """Ends this process with the status that Python would give it, but runs no exit handler."""
    status = 1
    try:
        if isinstance(cause, SystemExit) and isinstance(cause.code, int | None):
            status = (cause.code or 0) % 256
        else:
            traceback.print_exception(cause)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
