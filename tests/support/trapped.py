"""`paceline`, with traps. A file `trap-PID` that holds "MOMENT ACT" springs at that moment.

Each rank other than 0 has traps too, and leaves a file `rank-LEADER-PID`. A rank that has
broadcast or received one leaves `member-PID`.
"""

import functools
import os
import signal
import sys
from pathlib import Path

from paceline import storage
from paceline.cli import main
from paceline.distributed import rank_info
from paceline.distributed.worker import remote_concurrent
from refit.communicator import Communicator
from refit.stage import Stage


def spring(moment):
    """Returns whether to flip a bit, if this process is still there to do so."""
    trap = Path(f"trap-{os.getpid()}")
    wanted, _, act = trap.read_text().partition(" ") if trap.exists() else ("", "", "")
    if wanted != moment or not act:
        return False
    trap.unlink(missing_ok=True)
    if act != "FLIP":
        os.kill(os.getpid(), signal.Signals[f"SIG{act}"])
    return act == "FLIP"


def wrap(owner, name, change):
    """Passes a function's arguments through `change`, also when rank 0 calls it from afar."""
    real = getattr(owner, name)
    wrapper = functools.wraps(real)(lambda *arguments: real(*change(*arguments)))
    setattr(owner, name, remote_concurrent(wrapper))


def before(owner, name, moment):
    wrap(owner, name, lambda *arguments: (spring(moment), arguments)[1])


def install():
    wrap(Stage, "write", lambda stage, data: (stage, data ^ 1 if spring("receiving") else data))
    before(Communicator, "_finish", "broadcasting")
    before(Communicator, "_form", "forming")
    wrap(Communicator, "_join", lambda *same: Path(f"member-{os.getpid()}").touch() or same)
    before(storage, "fsync", "checkpointing")
    before(Stage, "_gather", "gathering")


if __name__ == "__main__":
    install()
    rank_info.PACELINE = [sys.executable, "-m", "tests.support.trapped"]
    if (leader := os.environ.setdefault("TRAPPED_LEADER", str(os.getpid()))) != str(os.getpid()):
        Path(f"rank-{leader}-{os.getpid()}").touch()
    main()
