import dataclasses

import numpy as np
import pytest

from paceline.errors import PacelineError
from paceline.models.dims import ModelDims
from paceline.types import Turn
from paceline.v1 import rollout_pb2 as pb
from tests.support.groups import completion
from trainer_svc.rollouts.validation import CompletionValidator


def kept(*lists):
    return {
        "kept_counts": np.int32([len(ids) for ids in lists]),
        "kept_ids": np.int32([id for ids in lists for id in ids]),
    }


def turns(*each):
    return {"turns": tuple(Turn(np.int32(context), *rest) for context, *rest in each)}


def check(**changes):
    sound = vars(completion([5, 6, 7], versions=[1, 1, 2])) | kept([5, 1], [6], [2, 7])
    max_turns = 2 if "turns" in changes else 0
    request = pb.RolloutRequest(max_new_tokens=3, min_version=1, top_k=2)
    changed = dataclasses.replace(completion([5]), **sound | changes)
    CompletionValidator(vocab_size=1000, max_length=8, max_turns=max_turns).check(
        changed, request, newest=2
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokens": np.int32([5, 6, -1])}, "outside the vocabulary"),
        ({"logprobs": np.float32([0, 0, -1e30])}, "below -80"),
        ({"scores": {"own": np.nan}}, "not finite"),
        ({"versions": np.int32([2, 1, 2])}, "versions fall"),
        ({"finish_reason": ""}, "finish reason"),
        (kept([5], [6]), "do not match the tokens"),
        (kept([5, 6], [], [7]), "too few"),
        (kept([5], [6], list(range(999))), "too many"),
        (kept([5], [6], [7, 1000]), "unknown"),
        (kept([5, 5], [1], [7]), "twice"),
        (kept([5], [1], [7]), "not among"),
        (turns(), "turns do not match"),
        (turns(([1], 2, False)), "turns do not match"),
        (turns(([1], 1, False), ([1], 1, True), ([1], 1, True)), "over 2 turns"),
        (turns(([1], 3, True)), "malformed"),
        (turns(([], 3, False)), "malformed"),
        (turns(([1000], 3, False)), "malformed"),
        (turns(([1] * 4, 2, False), ([1] * 2, 1, True)), "longer than the model takes"),
    ],
)
def test_each_kind_of_nonsense_is_named(changes, cause):
    check()
    check(**turns(([1], 2, False), ([], 1, True)))
    with pytest.raises(PacelineError, match=cause):
        check(**changes)


@pytest.mark.parametrize(
    ("experts", "cause"),
    [
        ([], "do not match"),
        ([0, 1] * 2, "do not match"),
        ([0, 4] * 3, "unknown"),
        ([2] * 6, "twice"),
    ],
)
def test_replayed_experts_must_be_the_models_and_cover_each_token_read(experts, cause):
    shape = ModelDims.of({"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2})
    request = pb.RolloutRequest(prompt_tokens=np.int32([1, 7]).tobytes(), max_new_tokens=2)

    def check(ids):
        replayed = dataclasses.replace(completion([5, 6]), experts=bytes(ids))
        CompletionValidator(1000, 8, 0, shape).check(replayed, request, newest=0)

    check([0, 3] * 3)
    with pytest.raises(PacelineError, match=cause):
        check(experts)


def test_ids_take_two_bytes_in_a_model_with_over_256_experts():
    shape = ModelDims.of({"num_hidden_layers": 1, "num_experts": 384, "num_experts_per_tok": 2})
    request = pb.RolloutRequest(prompt_tokens=np.int32([1]).tobytes(), max_new_tokens=1)

    def check(*ids):
        replayed = dataclasses.replace(completion([5]), experts=np.uint16(ids).tobytes())
        CompletionValidator(1000, 8, 0, shape).check(replayed, request, newest=0)

    check(1, 257)
    with pytest.raises(PacelineError, match="unknown"):
        check(1, 384)
