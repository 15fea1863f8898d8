"""Defines the environment of a run that sets `reward`."""

from dataclasses import replace

from paceline.config import Config
from paceline.data import Row
from paceline.envs.base import CallWorker, Environment, GroupResult, Policy
from paceline.rewards.errors import RewardError
from paceline.rewards.function import SampledGroup, metric_names
from paceline.rewards.weighted import Score, WeightedReward


class SingleTurnEnvironment(Environment):
    """Completes the prompt once for each seed, and scores the group with the reward functions."""

    def __init__(self, config: Config) -> None:
        self._config, self.name = config, ", ".join(reward.name for reward in config.reward)
        self.workers = config.scoring.workers if config.reward else 0
        self.timeout = config.scoring.timeout
        self._first_reward = next(iter(metric_names(config.reward)), "")

    def load(self) -> WeightedReward:
        return WeightedReward(self._config)

    async def run_group(self, row: Row, policy: Policy, call_worker: CallWorker) -> GroupResult:
        completions = [replace(c, first_reward=self._first_reward) for c in await policy.sample()]
        if not self._config.reward:  # A teacher alone trains them.
            return completions, None
        group = SampledGroup(
            row,
            texts=[completion.text for completion in completions],
            ids=[completion.tokens.tolist() for completion in completions],
            step=policy.min_version,
            steps=self._config.grpo.steps,
            truncated=[completion.finish_reason == "length" for completion in completions],
            begins_in_thinking=policy.begins_in_thinking(),
        )
        try:
            scored = zip(completions, await call_worker(group), strict=True)
        except RewardError as error:
            return completions, error
        return [replace(c, **Score(*fields)._asdict()) for c, fields in scored], None
