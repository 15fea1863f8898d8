"""The embedded engine's slow path, for a model that fails the probe."""

import itertools

import pytest
import torch

from paceline.errors import PacelineError
from paceline.models.hf import named_weights
from paceline.models.padded import PaddedDecoder, batches
from rollout_svc.engines.base import EngineConfig, Request
from rollout_svc.engines.embedded.engine import embedded_engine
from rollout_svc.engines.sampling_params import SamplingParams
from tests.support.models import DEVICE, configure, plain_logprobs, random_model
from tests.support.rig import PROMPT


def start(folder, max_length=512, **rollout):
    config, spec = configure(folder, model={"max_length": max_length}, rollout=rollout)
    engine = embedded_engine(EngineConfig(config.rollout, spec, DEVICE))
    engine.update_weights(named_weights(random_model("bloom")))
    return engine


def request(prompt_length, length):
    return Request(PROMPT[:prompt_length], [1, 2], SamplingParams(length, 0.7))


def run(engine, requests):
    """Adds a request before each step, and steps until all are finished. Returns the steps."""
    for steps, new in enumerate(itertools.chain(requests, itertools.repeat(None, 500))):
        if new:
            engine.add(new)
        elif all(one.is_finished for one in requests):
            return steps
        engine.step().extend_samples()
    raise AssertionError("the requests never finished")


def assert_right(requests):
    model = random_model("bloom")
    for sample in (sample for one in requests for sample in one.samples):
        expected = plain_logprobs(model, sample.request.prompt, sample.tokens, 0.7)
        assert torch.allclose(torch.tensor(sample.logprobs), expected, atol=2e-4)


@pytest.fixture
def widths(monkeypatch):
    """Gets the width of each forward pass."""
    found, real = [], PaddedDecoder.next_logits
    monkeypatch.setattr(
        PaddedDecoder, "next_logits", lambda one: found.append(one.width) or real(one)
    )
    return found


def test_requests_that_arrive_one_by_one_soon_share_forward_passes(models, widths, caplog):
    engine = start(models("bloom"))
    assert "the slow path, in padded batches, as its layers do more" in caplog.text
    widths.clear()
    requests = [request(2 + number, 30 - number % 5) for number in range(16)]
    steps = run(engine, requests)
    assert len(widths) < 2.5 * steps
    assert_right(requests)


def test_padding_never_makes_a_batch_longer_than_the_model_allows(models, widths):
    engine, requests = start(models("bloom"), 40), [request(35, 5), request(2, 38), request(3, 37)]
    for one in requests[1:]:
        engine.add(one)
    run(engine, requests[:1])
    run(engine, [request(1, 39)])
    assert max(widths) == 40
    assert_right(requests)


def test_a_cancelled_request_is_never_mentioned_again(models):
    engine, gone, kept = start(models("bloom")), request(5, 20), request(9, 6)
    engine.add(gone)
    engine.step().extend_samples()
    engine.add(waiting := request(3, 3))
    for one in gone, waiting:
        engine.cancel(one.samples)
    run(engine, [kept])
    assert (gone.num_tokens, waiting.num_tokens) == (2, 0)
    assert_right([kept])


def test_a_cache_size_is_refused_with_the_reason(models):
    with pytest.raises(PacelineError, match=r"kv_cache_gib cannot apply.*slow path"):
        start(models("bloom"), engine="transformers", kv_cache_gib=1)


def test_batches_hold_similar_lengths_within_their_budget():
    assert batches([3, 9, 30, 4, 9, 3], 20, pads=True) == [[2], [1, 4], [3, 0, 5]]
    assert batches([3, 9, 30, 4, 9, 3], 20, pads=False) == [[2], [1, 4], [3], [0, 5]]
