"""Defines the environment of a run that sets `agent.name`."""

import asyncio
import copy
import inspect
import traceback
from dataclasses import replace
from typing import NamedTuple

from paceline.config import Config
from paceline.data import Row
from paceline.envs.base import CallWorker, Environment, GroupResult, Policy, UserCode
from paceline.errors import PacelineError
from paceline.plugins.forks import forks_end_here
from paceline.plugins.loader import load_function
from paceline.rewards.errors import RewardError
from paceline.rewards.veto import as_reward

_GRACE_SECONDS = 10


class EpisodeResult(NamedTuple):
    reward: float | None = None
    """The reward is finite, a veto, or None."""
    error: str = ""
    timed_out: bool = False


class Agent(UserCode):
    """Runs a user's async agent function, with all the episodes of a group at once."""

    def __init__(self, name: str, timeout: float) -> None:
        self._function, code = load_function(name, "agent.name")
        self.code, self.sha256 = [code], code.sha256
        self._timeout, self._runner = timeout, asyncio.Runner()
        try:
            inspect.signature(self._function).bind("row", "base_url")
            if not inspect.iscoroutinefunction(self._function):
                raise TypeError
        except TypeError:
            raise PacelineError(
                f"agent.name: {name} must be async, and take a row and a base URL"
            ) from None

    def __call__(self, row: Row, urls: list[str]) -> list[EpisodeResult]:
        return self._runner.run(self._run_episodes(row, urls))

    async def _run_episodes(self, row: Row, urls: list[str]) -> list[EpisodeResult]:
        return await asyncio.gather(*(self._run_episode(copy.deepcopy(row), url) for url in urls))

    async def _run_episode(self, row: Row, url: str) -> EpisodeResult:
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                with forks_end_here():
                    reward = await self._function(row, url)
            return EpisodeResult(as_reward(reward))
        except (Exception, SystemExit):
            return EpisodeResult(None, traceback.format_exc()[-8000:], deadline.expired())


class AgentEnvironment(Environment):
    """Lets the user's agent talk to the model, and takes the reward that the agent returns."""

    uses_prompt = completes_every_seed = False

    def __init__(self, config: Config) -> None:
        self._settings = settings = config.agent
        self.name, self.workers = settings.name or "", settings.workers
        self.max_turns = 2 * settings.max_turns  # A forced tool call splits a reply in two.
        # A worker ends its episodes at their deadline, unless one of them blocks it.
        self.timeout = settings.timeout + _GRACE_SECONDS

    def load(self) -> Agent:
        return Agent(self.name, self._settings.timeout)

    async def run_group(self, row: Row, policy: Policy, call_worker: CallWorker) -> GroupResult:
        """Runs an episode a seed. Returns those that called the model, and the first error."""
        async with policy.episodes(self._settings.max_turns) as episodes:
            urls = [episode.url for episode in episodes]
            try:
                results = [EpisodeResult(*fields) for fields in await call_worker(row, urls)]
            except RewardError as error:
                results = [EpisodeResult(error=str(error))] * len(episodes)
        completions, errors = [], []
        for episode, result in zip(episodes, results, strict=True):
            completion = episode.completion()
            if completion and (result.timed_out or (result.error and episode.has_hit_a_limit)):
                reward = self._settings.limit_reward
                completions.append(replace(completion, reward=reward, finish_reason="length"))
                continue
            if completion:
                completions.append(replace(completion, reward=result.reward))
            if result.error:
                errors.append(result.error)
        return completions, RewardError(errors[0]) if errors else None
