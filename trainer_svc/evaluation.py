"""Scores the held-out prompts on the fleet."""

import asyncio
import statistics
import time

from paceline.types import Prompt
from trainer_svc.sampler import Sampler


async def evaluate(sampler: Sampler, prompts: list[Prompt], version: int) -> dict[str, float]:
    """Every token comes from `version`, as long as no newer one is published meanwhile."""
    began = time.monotonic()
    tasks = [asyncio.create_task(sampler.sample(p, version, held_out=True)) for p in prompts]
    try:
        groups = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    completions = [completion for group in groups for completion in group.completions]
    rewards = [completion.reward for completion in completions if completion.reward is not None]
    return {
        **({"eval/reward": statistics.fmean(rewards)} if rewards else {}),
        "eval/completions": len(rewards),
        "eval/length": statistics.fmean(len(completion.tokens) for completion in completions),
        "time/eval": time.monotonic() - began,
    }
