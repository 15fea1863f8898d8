import queue
import threading
import time

import pytest
import torch

from paceline.errors import PacelineError
from refit.transports.collective import Communicator


def test_an_aborted_backend_is_destroyed_on_its_own_thread_while_its_error_lives_on(monkeypatch):
    """gloo's destructor can block for minutes, so the event loop must never run it."""
    destroyers = queue.SimpleQueue()

    class Stuck:
        def broadcast(self, *_):
            return Work()

        def abort(self):
            pass

        def __del__(self):
            destroyers.put(threading.current_thread().name)

    class Work:
        def is_completed(self):
            return False

    def form_and_be_aborted(group, *_):
        time.sleep(0.05)  # The sender is waiting by now.
        group.abort()
        return Stuck()

    for form in form_and_be_aborted, lambda *_: Stuck():
        monkeypatch.setattr(Communicator, "_form", form)
        group = Communicator(
            "own", lambda: None, 0, 2, torch.device("cpu"), "127.0.0.1", timeout=0.2
        )
        with pytest.raises(PacelineError) as kept:
            group.send(torch.zeros(8, dtype=torch.uint8), 4)
        assert destroyers.get(timeout=10) == "own", kept
