"""`EngineRunner` with an engine that decodes in bursts and reports late, and the registry."""

import concurrent.futures
import importlib.util
import threading
import typing
import uuid
from types import SimpleNamespace

import pytest

from paceline import right_of_way
from paceline.config.rollout import RolloutConfig
from paceline.types import Version
from rollout_svc.engines import runner
from rollout_svc.engines.base import Request, StepOutput
from rollout_svc.engines.registry import ENGINES
from rollout_svc.engines.sampling_params import SamplingParams
from tests.support.project import wait_until

BURST = 4


class BurstEngine:
    """Each token is the weights that sampled it, and `step` returns the burst before this one."""

    max_running = 8

    def __init__(self):
        self.lengths, self.in_flight, self.weights = {}, [], None
        self.on_step = lambda: None

    def add(self, request):
        self.lengths |= dict.fromkeys(request.samples, 0)

    def step(self):
        self.on_step()
        burst = StepOutput(num_steps=BURST)
        for sample, length in list(self.lengths.items()):
            count = min(BURST, sample.request.params.max_tokens - length)
            burst.samples.append(sample)
            burst.tokens.append([self.weights] * count)
            burst.logprobs.append([-1.0] * count)
            self.lengths[sample] += count
            if reason := sample.request.finish_reason(self.weights, length + count):
                burst.finish_reasons[sample] = reason
                del self.lengths[sample]
        self.in_flight.append(burst)
        return self.in_flight.pop(0) if len(self.in_flight) > 1 else StepOutput(num_steps=0)

    def drain(self):
        while self.in_flight:
            yield self.in_flight.pop(0)

    def update_weights(self, weights):
        self.weights = weights


@pytest.fixture
def bursts(monkeypatch):
    monkeypatch.setattr(runner, "make_engine", lambda *_: BurstEngine())
    bursts = runner.EngineRunner(SimpleNamespace(settings=RolloutConfig(), shares_gpu=False))
    bursts.swap(0, Version("run", 0))
    yield bursts
    bursts.close()


def test_every_step_and_token_of_a_burst_is_counted(bursts):
    samples = bursts.submit(Request([1], [1, 2], SamplingParams(10)), None).result(60)
    assert [(len(s.logprobs), s.finish_reason) for s in samples] == [(10, "length")] * 2
    work = bursts.stats.take()
    assert (work.steps, work.tokens) == (3 * BURST, 20)


def test_a_refit_does_not_wait_for_a_learner_that_has_the_right_of_way(monkeypatch):
    gpu, is_waiting = str(uuid.uuid4()), threading.Event()

    def give_way(*arguments):
        is_waiting.set()
        right_of_way.give_way(*arguments)

    monkeypatch.setattr(right_of_way, "WAIT_SECONDS", 600)
    monkeypatch.setattr(right_of_way, "_POLLS", 60_000)
    monkeypatch.setattr(runner, "make_engine", lambda *_: BurstEngine())
    monkeypatch.setattr(runner, "gpu_uuid", lambda _: gpu)
    monkeypatch.setattr(runner, "give_way", give_way)
    config = SimpleNamespace(settings=RolloutConfig(), shares_gpu=True, device=None)
    shared = runner.EngineRunner(config)
    shared.swap(0, Version("run", 0))
    with concurrent.futures.ThreadPoolExecutor() as pool, right_of_way.claim(gpu):
        result = shared.submit(Request([1], [1], SamplingParams(4)), None)
        assert is_waiting.wait(60)
        pool.submit(shared.swap, 1, Version("run", 1)).result(60)
        assert not shared.stats.take().steps
    assert result.result(60)[0].tokens == [1] * 4
    shared.close()


def test_a_burst_in_flight_at_a_refit_keeps_the_version_that_sampled_it(bursts):
    request, swaps = Request([1], [1], SamplingParams(30)), []
    with concurrent.futures.ThreadPoolExecutor() as pool:

        def swap_once():
            if request.num_tokens and not swaps:
                swaps.append(pool.submit(bursts.swap, 1, Version("run", 1)))
                wait_until(lambda: not bursts._commands.empty(), "the swap to be queued")

        bursts.started.result().on_step = swap_once
        (sample,) = bursts.submit(request, None).result(60)
    assert sample.versions == sample.tokens == [0] * 12 + [1] * 18


def test_a_fetch_runs_within_the_pause_and_its_error_leaves_the_old_version_serving(bursts):
    def fetch():
        assert threading.current_thread().name == "engine"
        raise ConnectionError("the sender died")

    with pytest.raises(ConnectionError):
        bursts.swap(1, Version("run", 1), fetch)
    (sample,) = bursts.submit(Request([1], [1], SamplingParams(2)), None).result(60)
    assert sample.versions == sample.tokens == [0, 0]


def test_every_engine_that_the_config_names_is_registered():
    names = set(typing.get_args(RolloutConfig.model_fields["engine"].annotation))
    assert names - ENGINES.keys() == {"auto"}
    assert all(importlib.util.find_spec(path.partition(":")[0]) for path in ENGINES.values())
