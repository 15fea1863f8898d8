"""Scores the held-out prompts on the fleet."""

import asyncio
import math
import statistics
from dataclasses import dataclass

from paceline.config import Config
from paceline.config.schema import EvalConfig
from paceline.net.rpc import unless_stopped
from paceline.types import Completion, Group, Prompt
from trainer_svc.batch import mean_scores, teacher_kl
from trainer_svc.rollouts.client import RolloutClient
from trainer_svc.splits import splits


@dataclass
class Evaluator:
    """Evaluates before the first step, after the last, and every `eval.every` steps."""

    config: Config
    client: RolloutClient
    prompts: list[Prompt]
    stop: asyncio.Event

    async def run_if_due(self, step: int) -> dict[str, float]:
        every, timeline = self.config.eval.every, self.client.timeline
        is_due = step in (0, self.config.grpo.steps) or (every and step % every == 0)
        if not (is_due and self.prompts):
            return {}
        timeline.begin("eval")
        timeline.lap()
        groups = await unless_stopped(self.stop, self._sample_all(step))
        return summary(groups, self.config) | {"time/eval": timeline.lap()}

    async def _sample_all(self, version: int) -> list[Group]:
        """Samples all prompts from `version`, provided that no newer one is published meanwhile."""
        calls = [self.client.sample(prompt, version, held_out=True) for prompt in self.prompts]
        tasks = [asyncio.create_task(call) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


def summary(groups: list[Group], config: Config) -> dict[str, float]:
    """Returns the eval metrics: of all the groups, and of each environment and data source."""
    settings = {name: view.eval for name, view in config.by_environment().items()}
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
        own = settings[group.prompt.environment]
        counts.append((own.samples, sum(_has_passed(c, own) for c in group.completions)))
    vetoed, n = sum(completion.is_vetoed for completion in completions), min(counts)[0]
    return {
        **({"reward": statistics.fmean(rewards)} if rewards else {}),
        **{
            f"pass@{k}": statistics.fmean(pass_at(k, *count) for count in counts)
            for k in sorted({n, *(1 << power for power in range(n.bit_length()))})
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
