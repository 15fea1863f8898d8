"""`paceline`, with traps. A file `trap-PID` that holds "MOMENT ACT" springs at that moment."""

import os
import signal
from pathlib import Path

from paceline import storage
from paceline.cli import main
from refit import receiver
from refit.transports.communicator import Communicator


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


def before(owner, name, moment):
    real = getattr(owner, name)

    def trapped(*arguments):
        spring(moment)
        return real(*arguments)

    setattr(owner, name, trapped)


def trapped_fill(flat, buckets, fill=receiver._fill):
    fill(flat, (b ^ 1 if index and spring("receiving") else b for index, b in enumerate(buckets)))


if __name__ == "__main__":
    receiver._fill = trapped_fill
    before(Communicator, "_finish", "broadcasting")
    before(Communicator, "_form", "forming")
    before(storage, "fsync", "checkpointing")
    main()
