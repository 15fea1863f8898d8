"""Defines the environment of a run that sets `reward`."""

from dataclasses import replace

from paceline.config import Config
from paceline.data import Row
from paceline.envs.base import CallWorker, Environment, GroupResult, Policy
from paceline.rewards.errors import RewardError
from paceline.rewards.function import SampledGroup, metric_names
from paceline.rewards.weighted import WeightedReward


class SingleTurnEnvironment(Environment):
    """Completes the prompt once for each seed, and scores the group with the reward functions."""

    def __init__(self, config: Config) -> None:
        self._config, self.name = config, ", ".join(reward.name for reward in config.reward)
        self.workers, self.timeout = config.scoring.workers, config.scoring.timeout
        self._first_reward = next(iter(metric_names(config.reward)), "")

    def load(self) -> WeightedReward:
        return WeightedReward(self._config)

    async def run_group(self, row: Row, policy: Policy, call_worker: CallWorker) -> GroupResult:
        completions = [replace(c, first_reward=self._first_reward) for c in await policy.sample()]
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
        return [replace(c, reward=reward, scores=scores) for c, (reward, scores) in scored], None
