import queue
import threading

import pytest
import torch

from paceline.errors import PacelineError
from refit.communicator import Communicator, Communicators, Group


@pytest.mark.parametrize("when", ["forming", "broadcasting"])
def test_an_aborted_backend_is_destroyed_on_its_own_thread_while_its_error_lives_on(
    monkeypatch, when
):
    """gloo's destructor can block for minutes, so the event loop must never run it."""
    destroyers, sender_waits = queue.SimpleQueue(), threading.Event()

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

    def poll(*arguments, real=Communicator._poll):
        sender_waits.set()
        real(*arguments)

    def form(group, *_):
        if when == "forming":
            assert sender_waits.wait(60)
            group.abort()
        return Stuck()

    monkeypatch.setattr(Communicator, "_poll", poll)
    monkeypatch.setattr(Communicator, "_form", form)
    timeout, cause = (600, "was aborted") if when == "forming" else (0.2, "took over 0.2 s")
    group = Communicator(Group("own", "gloo", "127.0.0.1", 0, 0, 2, timeout), torch.device("cpu"))
    with pytest.raises(PacelineError, match=cause) as kept:
        group.send(0, 0, torch.zeros(8, dtype=torch.uint8), 4)
    assert destroyers.get(timeout=60) == "own", kept


def test_an_abort_that_overtakes_its_call_still_ends_it():
    communicators = Communicators(torch.device("cpu"))
    communicators.abort("late")
    with pytest.raises(PacelineError, match="was aborted"):
        communicators.get(Group("late", "gloo", "127.0.0.1", 0, 0, 2, 600))
