import threading
import uuid

import pytest

from paceline import right_of_way
from trainer_svc.fleet.colocation import ahead_of_engines


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(right_of_way, "WAIT_SECONDS", 600)
    return str(uuid.uuid4())


def engine(gpu):
    arguments = gpu, threading.Event()
    thread = threading.Thread(target=right_of_way.give_way, args=arguments, daemon=True)
    thread.start()
    return thread


def has_ended(thread, seconds=60):
    thread.join(seconds)
    return not thread.is_alive()


async def test_an_engine_waits_for_a_learner_with_a_backlog_on_its_own_gpu(gpu):
    async with ahead_of_engines(gpu, lambda: False):
        assert has_ended(engine(gpu))
    async with ahead_of_engines(gpu, lambda: True):
        assert not has_ended(waiting := engine(gpu), 0.2)
        assert has_ended(engine(f"{gpu}-other"))
    assert has_ended(waiting)


def test_a_learner_that_never_ends_only_delays_an_engine(gpu, monkeypatch):
    monkeypatch.setattr(right_of_way, "WAIT_SECONDS", 0.01)
    with right_of_way.claim(gpu), right_of_way.claim(gpu):  # A second run may share the GPU.
        assert has_ended(engine(gpu))
