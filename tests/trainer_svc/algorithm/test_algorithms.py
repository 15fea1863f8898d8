"""Each algorithm against a few lines of its paper's formula, on values and on gradients."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch

from paceline.errors import PacelineError
from tests.support.groups import completion, group, micro_batches, settings
from tests.support.models import random_model
from tests.support.steps import (
    LONGEST,
    REWARDS,
    TEMPERATURE,
    distance,
    gradient,
    padded,
    sampled,
    saved,
    slot,
    step,
    updates_for,
)
from trainer_svc.algorithm.lr_schedule import learning_rate
from trainer_svc.learners.logprobs import Objective, labels_of

R = torch.tensor(REWARDS)[..., None]  # [groups, samples, 1]


def normalised(r):
    return (r - r.mean(1, True)) / r.std(1, keepdim=True)


def ppo(ratio, a, low=0.2, high=0.2):
    return torch.min(ratio * a, ratio.clamp(1 - low, 1 + high) * a)


def token_mean(x, mask):
    return (x * mask).sum() / mask.sum()


def grpo_paper(new, old, mask):
    return -((ppo((new - old).exp(), normalised(R)) * mask).sum(2) / mask.sum(2)).mean()


def dr_grpo_paper(new, old, mask):
    return -(ppo((new - old).exp(), R - R.mean(1, True)) * mask).sum(2).mean() / LONGEST


def dapo_paper(new, old, mask):
    cache = 0.2 * LONGEST
    shaped = R + ((LONGEST - cache - mask.sum(2, True)) / cache).clamp(max=0)
    return -token_mean(ppo((new - old).exp(), normalised(shaped), 0.2, 0.28), mask)


def gspo_paper(new, old, mask):
    s = (((new - old) * mask).sum(2, True) / mask.sum(2, True)).exp()
    return -ppo(s, normalised(R), 3e-4, 4e-4).mean()


def cispo_paper(new, old, mask):
    return -token_mean((new - old).exp().clamp(max=5).detach() * normalised(R) * new, mask)


def rloo_paper(new, old, mask):
    others = (R.sum(1, True) - R) / (R.shape[1] - 1)
    return -((R - others) * (new * mask).sum(2, True)).mean()


def corrected(weigh):
    """Decoupled PPO: the clip is around the step's first policy, and a weight does the rest."""

    def formula(new, old, mask):
        weights = weigh(new.detach() - old, mask)
        return -token_mean(weights * ppo((new - new.detach()).exp(), normalised(R)), mask)

    return formula


def within(weights, low, high):
    return weights * ((low <= weights) & (weights <= high))


CASES = {
    "grpo": ({"preset": "grpo"}, 1, grpo_paper),
    "dr_grpo": ({"preset": "dr_grpo"}, 1, dr_grpo_paper),
    "dapo": ({"preset": "dapo"}, 1, dapo_paper),
    "gspo": ({"preset": "gspo"}, 0, gspo_paper),
    "gspo, clipped": ({"preset": "gspo", "correction": "ratio"}, 0.001, gspo_paper),
    "cispo": ({"preset": "cispo"}, 1.5, cispo_paper),
    "rloo": ({"preset": "rloo"}, 0, rloo_paper),
    "uncorrected": ({"correction": "none"}, 1, corrected(lambda gap, _: 1)),
    "decoupled": ({"correction": "decoupled"}, 1, corrected(lambda gap, _: gap.exp())),
    "truncated": ({"correction": "truncated"}, 1, corrected(lambda gap, _: gap.exp().clamp(max=2))),
    "masked by sequence": (
        {"correction": "masked", "correction_level": "sequence", "correction_min": 0.5},
        0.4,
        corrected(lambda gap, mask: within((gap * mask).sum(2, True).exp(), 0.5, 2)),
    ),
}


@pytest.mark.parametrize(
    "backend", ["transformers", pytest.param("megatron", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("algorithm", "noise", "formula"), CASES.values(), ids=CASES)
async def test_an_algorithm_matches_its_formula(models, backend, algorithm, noise, formula):
    model, groups = random_model("qwen3"), sampled(noise)
    updates = updates_for(models(), {"backend": backend}, algorithm=algorithm)
    loss, found = await step(updates, groups)
    expected = formula(*padded(model, groups))
    assert loss == pytest.approx(expected.item(), abs=2e-5, rel=1e-4)
    assert distance(found, gradient(model, expected)) < 2e-4


def entropies(model, groups):
    for one in groups:
        for c in one.completions:
            ids = torch.tensor([[*one.prompt.tokens, *c.tokens[:-1]]])
            logits = model(ids).logits[0, len(one.prompt.tokens) - 1 :] / TEMPERATURE
            yield torch.distributions.Categorical(logits=logits).entropy()


async def test_the_entropy_bonus(models):
    model, groups = random_model("qwen3"), sampled(1)
    updates = updates_for(models(), algorithm={"preset": "cispo", "entropy": 3})
    loss, found = await step(updates, groups)
    expected = (
        cispo_paper(*padded(model, groups)) - 3 * torch.cat([*entropies(model, groups)]).mean()
    )
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert distance(found, gradient(model, expected)) < 2e-4


async def test_several_updates_clip_around_the_policy_with_which_the_step_began(models):
    model, groups = random_model("qwen3"), sampled(0.3)
    algorithm = {"minibatches": 2, "passes": 2, "correction": "decoupled", "ratio_cap": None}
    updates = updates_for(models(), {"lr": 2e-4}, algorithm=algorithm)
    loss, found = await step(updates, groups)

    first, losses, clipped = copy.deepcopy(model), [], 0
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, betas=(0.0, 0.999), weight_decay=0)
    for index in 0, 1, 0, 1:
        new, old, mask = padded(model, groups[index : index + 1])
        start = padded(first, groups[index : index + 1])[0].detach()
        terms = (start - old).exp() * ppo((new - start).exp(), normalised(R[index : index + 1]))
        clipped += int(((new - start).abs() > 0.25).sum())
        losses.append(-token_mean(terms, mask))
        expected = gradient(model, losses[-1])
        optimizer.step()
    assert clipped and int(saved(updates.learner)["updates"]) == 4
    assert loss == pytest.approx(torch.stack(losses).mean().item(), abs=1e-3)
    assert distance(found, expected) < 1e-2


async def test_a_users_own_loss(models, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def good(t):\n    return -t.advantages * t.completion_mean(t.logprobs) - t.entropy\n"
        "def scalar(t):\n    return t.logprobs.sum()\n"
        "def two(t, config): ...\n"
    )
    model, groups = random_model("qwen3"), sampled(1)

    def using(name):
        return updates_for(models(), algorithm={"loss": f"{tmp_path}/mine.py:{name}"})

    _, found = await step(using("good"), groups)
    new, _, mask = padded(model, groups)
    expected = (
        -token_mean(normalised(R) * new, mask) - torch.cat([*entropies(model, groups)]).mean()
    )
    assert distance(found, gradient(model, expected)) < 2e-4
    with pytest.raises(PacelineError, match="one loss a token"):
        await step(using("scalar"), groups)
    with pytest.raises(PacelineError, match="must take one argument"):
        using("two")


def test_truncated_completions_can_be_masked_and_still_set_the_baseline():
    cut = dataclasses.replace(completion([5, 6], 0.0), finish_reason="length")
    algorithm = {"mask_truncated": True, "advantage": "centred"}
    (micro_batch,) = micro_batches([group([1], [cut, completion([7], 1.0)])], algorithm=algorithm)
    assert (micro_batch.targets().tolist(), micro_batch.advantages) == ([7], [0.5])


@pytest.mark.parametrize(
    ("decay", "rates"),
    [
        ("none", [4, 8, 8, 8, 8, 8]),
        ("linear", [4, 8, 8, 6.5, 5, 3.5]),
        ("cosine", [4, 8, 8, 5 + 3 / math.sqrt(2), 5, 5 - 3 / math.sqrt(2)]),
    ],
)
def test_warm_up_and_decay(decay, rates):
    trainer = {"lr": 8, "warmup_steps": 2, "decay": decay, "min_lr": 2 * (decay != "none")}
    config = settings(grpo={"steps": 6}, trainer=trainer)
    assert [learning_rate(config.trainer, step, 6) for step in range(1, 7)] == pytest.approx(rates)


@pytest.mark.parametrize(
    "backend", ["transformers", pytest.param("megatron", marks=pytest.mark.slow)]
)
async def test_the_scheduled_rate_reaches_the_optimizer(models, backend):
    updates = updates_for(models(), {"backend": backend, "warmup_steps": 4})
    before = slot(updates.learner, "weights")["lm_head.weight"]
    await step(updates, sampled(0))
    moved = slot(updates.learner, "weights")["lm_head.weight"] - before
    assert moved.abs().max() == pytest.approx(1e-3 / 4, rel=1e-2)  # Adam's first step is its rate.


@pytest.mark.parametrize("entropy", [0, 1])
def test_the_trainer_normalises_over_the_ids_that_were_kept(entropy):
    one = dataclasses.replace(
        completion([1, 2]), kept_counts=np.int32([2, 1]), kept_ids=np.int32([0, 1, 2])
    )
    (micro_batch,) = micro_batches([group([1], [one])])
    logits = torch.tensor([[0.5, 0.3, 0.2]] * 2).log().requires_grad_()
    objective = Objective(settings(algorithm={"entropy": entropy}))
    found = objective.logprobs_from_logits(logits, *labels_of(micro_batch, logits.device))
    assert found.logprobs.exp().tolist() == pytest.approx([0.3 / 0.8, 1])
    sum(field.sum() for field in found if field is not None).backward()
    assert logits.grad.isfinite().all() and logits.grad[0, 2] == 0
