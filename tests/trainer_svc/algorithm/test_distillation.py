"""A teacher's part in the gradient, and the metrics of a step's policy."""

import dataclasses

import numpy as np
import pytest
import torch

from tests.support.groups import arriving
from tests.support.models import random_model
from tests.support.steps import REWARDS, distance, gradient, padded, sampled, step, updates_for


def taught(groups, gaps, has_reward):
    """The teacher's logprob of token `i` of each completion is the sampler's plus `gaps[i]`."""

    def with_teacher(c):
        logprobs = c.logprobs + gaps[: len(c.tokens)]
        return dataclasses.replace(
            c, teacher_logprobs=logprobs, reward=c.reward if has_reward else None
        )

    return [dataclasses.replace(g, completions=[*map(with_teacher, g.completions)]) for g in groups]


GAPS = np.array([1, -2, 0.5, -40, 0, 3, -1, 2, -3, 1], np.float32)


@pytest.mark.parametrize("has_reward", [False, True])
async def test_each_token_is_pushed_by_its_own_gap_to_the_teacher(models, has_reward):
    model, groups = random_model("qwen3"), taught(sampled(0), GAPS, has_reward)
    updates = updates_for(models(), teacher={"name": "unused", "weight": 0.5})
    found = (await step(updates, groups))[1]

    new, _, mask = padded(model, groups)
    rewards = torch.tensor(REWARDS)[..., None]
    advantages = has_reward * (rewards - rewards.mean(1, True)) / rewards.std(1, keepdim=True)
    advantages = advantages + 0.5 * torch.tensor(GAPS).clamp(min=-10)
    assert distance(found, gradient(model, -(advantages * new * mask).sum() / mask.sum())) < 2e-4


async def test_a_step_logs_its_entropy_clipping_and_both_divergences(models):
    model, groups = random_model("qwen3"), taught(sampled(1), 0 * GAPS - 0.25, has_reward=True)
    updates = updates_for(models(), teacher={"name": "unused"}, algorithm={"kl": 0.1})
    batch = await updates.forward_backward(1, arriving(groups))
    metrics = await updates.optimizer_step(batch) | batch.metrics()

    new, old, mask = (part.detach() for part in padded(model, groups))
    ratio, advantages = (new - old).exp(), torch.tensor(batch.advantages)[..., None]
    is_clipped = torch.where(advantages > 0, ratio > 1.28, (ratio < 0.8) | (ratio > 3))
    assert 0 < metrics["clip_fraction"] == pytest.approx((is_clipped * mask).sum() / mask.sum())
    assert metrics["entropy"] == pytest.approx(-old.sum() / mask.sum())
    assert metrics["teacher/kl"] == pytest.approx(0.25)
    assert metrics["kl"] == pytest.approx(0, abs=1e-6)
    batch = await updates.forward_backward(2, arriving(groups))
    moved = np.concatenate([micro.start_logprobs for micro in batch.minibatches[0]])
    gap = new[mask.bool()].numpy() - moved
    expected = (np.expm1(gap) - gap).mean()
    assert 0 < (await updates.optimizer_step(batch))["kl"] == pytest.approx(expected, rel=1e-2)
