import asyncio
import dataclasses
import math

import numpy as np
import pytest
import torch

from paceline.config.algorithm import AlgorithmConfig
from paceline.losses import Tokens
from paceline.models.dims import ModelDims
from paceline.models.families.registry import family_of
from paceline.models.megatron.weight_map import Split, pieces
from tests.support.groups import arriving, completion, group, micro_batches, settings
from trainer_svc.algorithm.advantages import group_advantages
from trainer_svc.algorithm.losses import token_losses
from trainer_svc.batch import Batch
from trainer_svc.learners.base import ForwardOutput
from trainer_svc.learners.logprobs import Objective
from trainer_svc.train_step import TrainStep


def test_equal_rewards_give_exactly_zero_and_one_outlier_gives_sample_deviations():
    assert group_advantages([0.35] * 7) == [0.0] * 7
    assert group_advantages([0.35] * 7 + [0.95]) == pytest.approx(
        [-0.3536] * 7 + [2.4749], abs=1e-4
    )


def test_unscored_completions_are_left_out_of_the_baseline():
    assert group_advantages([1, None, 0, 1]) == pytest.approx([0.577, 0, -1.155, 0.577], abs=1e-3)
    assert group_advantages([None, 1]) == [0, 0]


def test_the_trainer_applies_the_temperature():
    objective = Objective(settings(sampling={"temperature": 0.5}))
    found = objective.logprobs_from_logits(torch.tensor([[2.0, 1, 0]]), torch.tensor([0]))
    assert found.logprobs.item() == pytest.approx(-0.142932, abs=1e-6)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [
        (1.1, 1, -1.1, -1.1),
        (1.5, 1, -1.2, 0),
        (0.5, 1, -0.5, -0.5),
        (0.5, -1, 0.8, 0),
        (2.0, -1, 2.0, 2.0),
        (9.0, -1, 3.0, 0),
        (1e60, -1, 3.0, 0),
        (1e60, 0, 0, 0),
    ],
)
def test_the_ratio_is_clipped_and_capped(ratio, advantage, loss, gradient):
    logprob = torch.tensor([math.log(ratio)], requires_grad=True)
    zero = torch.zeros(1)
    tokens = Tokens(logprob, zero, zero, torch.tensor([advantage]), zero.long())
    found = token_losses(AlgorithmConfig(), tokens)
    found.backward()
    assert (found.item(), logprob.grad.item()) == pytest.approx((loss, gradient), abs=1e-6)


def batch_of(step, completions, logprobs):
    groups = [group([1], completions)]
    (micro_batch,) = micro_batches(groups)
    micro_batch.start_logprobs = np.array(logprobs)
    return Batch(step, groups, minibatches=[[micro_batch]])


async def loss_of(completions, losses):
    """The step's loss, and what the learner was told to divide by, given each pack's losses."""
    coming, loss_denominators = iter(losses), []

    class Scripted:
        num_microbatches, pair_cost = 1, 0

        def accumulate(self, micro_batches):
            return [
                ForwardOutput(micro_batch.sampler_logprobs(), np.array(next(coming)), [0], [0])
                for micro_batch in micro_batches
            ]

        def step(self, loss_denominator, lr):
            loss_denominators.append(loss_denominator)
            return 0.0

    config = settings(grpo={"prompts_per_step": 1}, trainer={"micro_batch_tokens": 1})
    updates = TrainStep(config, Scripted(), asyncio.to_thread)
    batch = await updates.forward_backward(1, arriving([group([1], completions)]))
    return (await updates.optimizer_step(batch))["loss"], loss_denominators


async def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches():
    assert await loss_of([completion([5]), completion([5, 6, 7])], [[4.0], [0.0] * 3]) == (1, [4])


async def test_masked_tokens_count_for_nothing():
    masked = completion([5] * 6, reward=None)
    assert await loss_of([completion([5, 6]), masked], [[1.0, 1.0]]) == (1, [2])
    assert await loss_of([masked], []) == (0, [])


def test_lag_counts_from_the_oldest_token_and_mismatch_is_reported_by_lag():
    spanning = completion([5, 6], logprobs=[-1, -1], versions=[0, 1])
    fresh = completion([7], logprobs=[-1], versions=[1])
    assert group([1], [fresh, spanning]).oldest_version == 0
    metrics = batch_of(2, [spanning, fresh], [-2.0, -0.5, -1.0]).metrics()
    error = "mismatch/token_mult_prob_error"
    assert metrics["lag/max"] == 1
    assert metrics[error] == pytest.approx((math.e + math.exp(0.5) + 1) / 3)
    assert metrics[f"{error}/lag_1"] == pytest.approx(math.e)
    assert metrics[f"{error}/lag_0"] == pytest.approx((math.exp(0.5) + 1) / 2)
    assert metrics[f"{error}/fresh"] == 1
    assert metrics["mismatch/gen_kl_error/lag_1"] == pytest.approx(1 / math.e)
    # Two more steps in the queue are two more of lag.
    assert batch_of(4, [spanning], [0, 0]).metrics()["lag/max"] == 3


def test_unscored_completions_and_failed_groups_are_counted():
    failed = dataclasses.replace(group([1], [completion([5], None)] * 2), reward_error="too slow")
    metrics = Batch(
        1, [failed, group([1], [completion([5], r) for r in (1, None, 0, 1)])]
    ).metrics()
    assert (metrics["reward/unscored"], metrics["reward/errors"]) == (3, 1)
    assert metrics["reward/mean"] == pytest.approx(2 / 3)


def test_two_rows_with_the_same_text_are_two_groups():
    groups = [
        group([1, 7], [completion([5], low), completion([6], low + 1)], row)
        for row, low in enumerate([0, 10])
    ]
    (micro_batch,) = micro_batches(groups)
    assert len(micro_batch.parts) == 2
    assert micro_batch.advantages == pytest.approx([-0.7071, 0.7071] * 2, abs=1e-4)


@pytest.mark.parametrize(("kind", "shape"), [("weight", (8, 1)), ("bias", (8,))])
def test_megatrons_fused_qkv_is_interleaved_by_kv_head(kind, shape):
    sizes = ModelDims.of({"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 1})
    name, fused = f"decoder.layers.3.self_attention.linear_qkv.{kind}", torch.arange(8).view(shape)
    parts = {
        piece.tensor: piece.view(fused).flatten(0, 1)
        for piece in pieces(name, family_of("qwen2"), sizes, Split())
    }
    assert {key: part.flatten().tolist() for key, part in parts.items()} == {
        f"model.layers.3.self_attn.q_proj.{kind}": [0, 1, 4, 5],
        f"model.layers.3.self_attn.k_proj.{kind}": [2, 6],
        f"model.layers.3.self_attn.v_proj.{kind}": [3, 7],
    }
    second_rank = torch.zeros_like(fused[:4])
    for piece in pieces(name, family_of("qwen2"), sizes, Split(1, 2)):
        piece.load(second_rank, parts[piece.tensor])
    assert torch.equal(second_rank, fused[4:])
