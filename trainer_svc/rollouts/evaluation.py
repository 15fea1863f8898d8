"""Scores the held-out prompts on the fleet."""

import asyncio
import math
import statistics

from paceline.config import Config
from paceline.config.sampling import EvalConfig
from paceline.types import Completion, Group, Prompt
from trainer_svc.batch import mean_scores, teacher_kl
from trainer_svc.rollouts.client import PromptFailedError, RolloutClient
from trainer_svc.splits import splits


async def sample_all(client: RolloutClient, prompts: list[Prompt], version: int) -> list[Group]:
    """Samples each prompt from exactly `version`, or raises PromptFailedError."""

    async def sample(prompt: Prompt) -> Group:
        group = await client.sample(prompt, version, held_out=True)
        if any(completion.versions.max() > version for completion in group.completions):
            raise PromptFailedError(f"no replica is left that holds version {version}")
        return group

    tasks = [asyncio.create_task(sample(prompt)) for prompt in prompts]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def summary(groups: list[Group], config: Config) -> dict[str, float]:
    """Returns the eval metrics: of all the groups, and of each environment and data source."""
    views = config.by_environment().items()
    settings = {name: view.eval for name, view in views if view.has_reward}
    return {
        f"eval/{prefix}{name}": value
        for prefix, part in ({"": groups} | splits(groups)).items()
        for name, value in _scores(part, settings).items()
    }


def _scores(groups: list[Group], settings: dict[str, EvalConfig]) -> dict[str, float]:
    """An unscored completion is out of the mean, and has not passed."""
    completions = [completion for group in groups for completion in group.completions]
    rewards = [reward for group in groups for reward in group.rewards]
    counts = []  # Of each group's samples, and of those that passed.
    for group in groups:
        if own := settings.get(group.prompt.environment):  # With only a teacher, nothing passes.
            counts.append((own.samples, sum(_has_passed(c, own) for c in group.completions)))
    vetoed = sum(completion.is_vetoed for completion in completions)
    n = min((samples for samples, _ in counts), default=0)
    return {
        **({"reward": statistics.fmean(rewards)} if rewards else {}),
        **{
            f"pass@{k}": statistics.fmean(pass_at(k, *count) for count in counts)
            for k in sorted({n, *(1 << power for power in range(n.bit_length()))} - {0})
        },
        **mean_scores("rewards/", completions),
        **teacher_kl("", completions),
        **({"vetoed": vetoed} if vetoed else {}),
        "prompts": len(groups),
        "completions": len(rewards),
        "length": statistics.fmean(len(completion.tokens) for completion in completions),
    }


def _has_passed(completion: Completion, settings: EvalConfig) -> bool:
    name = settings.pass_on or completion.first_reward
    is_total = settings.pass_on == "total" or not name
    score = completion.reward if is_total else completion.scores.get(name)
    return not completion.is_vetoed and score is not None and score >= settings.pass_reward


def pass_at(k: int, samples: int, passed: int) -> float:
    """Returns the chance that `k` samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)
