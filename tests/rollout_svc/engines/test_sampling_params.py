"""The ranges of the sampling settings, for inference and for training."""

import pytest

from paceline.errors import PacelineError
from paceline.v1.rollout_pb2 import RolloutRequest
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.inference import Sampling


@pytest.mark.parametrize("kind", [SamplingParams, Sampling])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 0),
        ("temperature", 3),
        ("top_p", 0),
        ("top_k", -1),
        ("stop", ""),
        ("top_logprobs", 21),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(kind, name, value):
    with pytest.raises(PacelineError, match=f"^{name}"):
        kind(**{name: value})


def test_a_rollout_with_no_top_p_keeps_every_token():
    message = RolloutRequest(max_new_tokens=3, temperature=0.5)
    assert SamplingParams.for_rollout(message) == SamplingParams(3, 0.5, top_p=1)


def test_a_rollout_cannot_be_greedy():
    with pytest.raises(ValueError, match=r"temperature must be from 0\.01"):
        SamplingParams.for_rollout(RolloutRequest(max_new_tokens=3, temperature=0))
