"""Scores the held-out prompts on the fleet."""

import asyncio
import math
import statistics

from paceline.config import schema
from paceline.types import Group, Prompt
from trainer_svc.batch import mean_scores
from trainer_svc.sampler import Sampler


async def sample_all(sampler: Sampler, prompts: list[Prompt], version: int) -> list[Group]:
    """Every token comes from `version`, as long as no newer one is published meanwhile."""
    tasks = [asyncio.create_task(sampler.sample(p, version, held_out=True)) for p in prompts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def summary(groups: list[Group], settings: schema.Eval) -> dict[str, float]:
    """An unscored completion is left out of the mean, and has not passed."""
    completions = [completion for group in groups for completion in group.completions]
    rewards = [reward for group in groups for reward in group.rewards]
    passed = [sum(reward >= settings.pass_reward for reward in group.rewards) for group in groups]
    n = settings.samples
    return {
        **({"eval/reward": statistics.fmean(rewards)} if rewards else {}),
        **{
            f"eval/pass@{k}": statistics.fmean(pass_at(k, n, count) for count in passed)
            for k in sorted({n, *(1 << power for power in range(n.bit_length()))})
        },
        **mean_scores("eval/rewards/", completions),
        "eval/prompts": len(groups),
        "eval/completions": len(rewards),
        "eval/length": statistics.fmean(len(completion.tokens) for completion in completions),
    }


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that `k` of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
