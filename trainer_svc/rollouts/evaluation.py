"""Scores the held-out prompts on the fleet."""

import asyncio
import math
import statistics

from paceline.config.schema import EvalConfig
from paceline.types import Completion, Group, Prompt
from trainer_svc.batching.batch import mean_scores
from trainer_svc.rollouts.client import RolloutClient


async def sample_all(sampler: RolloutClient, prompts: list[Prompt], version: int) -> list[Group]:
    """Every token comes from `version`, as long as no newer one is published meanwhile."""
    tasks = [asyncio.create_task(sampler.sample(p, version, held_out=True)) for p in prompts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def summary(groups: list[Group], settings: EvalConfig) -> dict[str, float]:
    """An unscored completion is left out of the mean, and has not passed."""
    completions = [completion for group in groups for completion in group.completions]
    rewards = [reward for group in groups for reward in group.rewards]
    passed = [sum(_has_passed(c, settings) for c in group.completions) for group in groups]
    vetoed, n = sum(completion.is_vetoed for completion in completions), settings.samples
    return {
        **({"eval/reward": statistics.fmean(rewards)} if rewards else {}),
        **{
            f"eval/pass@{k}": statistics.fmean(pass_at(k, n, count) for count in passed)
            for k in sorted({n, *(1 << power for power in range(n.bit_length()))})
        },
        **mean_scores("eval/rewards/", completions),
        **({"eval/vetoed": vetoed} if vetoed else {}),
        "eval/prompts": len(groups),
        "eval/completions": len(rewards),
        "eval/length": statistics.fmean(len(completion.tokens) for completion in completions),
    }


def _has_passed(completion: Completion, settings: EvalConfig) -> bool:
    name = settings.pass_on or completion.first_reward
    is_total = settings.pass_on == "total" or not name
    score = completion.reward if is_total else completion.scores.get(name)
    return not completion.is_vetoed and score is not None and score >= settings.pass_reward


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
