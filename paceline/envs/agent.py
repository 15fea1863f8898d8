"""Defines the environment of a run that sets `agent.name`."""

import asyncio
import copy
import inspect
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from paceline.config import Config
from paceline.config.rewards import AgentConfig
from paceline.data import Row
from paceline.envs.base import CallWorker, Environment, GroupResult, Policy, UserCode
from paceline.errors import PacelineError
from paceline.plugins.forks import forks_end_here
from paceline.plugins.loader import load_function
from paceline.rewards.errors import RewardError
from paceline.rewards.function import constructed
from paceline.rewards.veto import VETO, as_reward

BUILT_IN = {"openenv": "paceline.envs.openenv:OpenEnv"}
_GRACE_SECONDS = 10


class EpisodeResult(NamedTuple):
    reward: float | None = None
    """The reward is finite, a veto, or None."""
    error: str = ""
    timed_out: bool = False
    scores: dict[str, float] | None = None
    """These are the finite ones of the named rewards."""

    @classmethod
    def of(cls, returned: Any) -> Self:
        """Takes a reward, or named rewards. Their total is the one named `reward`, or their sum."""
        if not isinstance(returned, Mapping):
            return cls(as_reward(returned))
        named = {str(name): as_reward(value) for name, value in returned.items()}
        scores = {name: v for name, v in named.items() if v is not None and v != VETO}
        terms = [named["reward"]] if "reward" in named else named.values()
        known = [term for term in terms if term is not None]
        return cls(as_reward(sum(known)) if known else None, scores=scores)


class Agent(UserCode):
    """Runs a user's async agent function, with all the episodes of a group at once."""

    def __init__(self, settings: AgentConfig) -> None:
        name, self._arguments = settings.name or "", settings.args
        self._function, code = load_function(BUILT_IN.get(name, name), "agent.name")
        if name in BUILT_IN:
            self._function = constructed(self._function, settings.args, f"agent: {name}").__call__
            self._arguments = {}
        self.code, self.sha256 = [code], code.sha256
        self._timeout, self._runner = settings.timeout, asyncio.Runner()
        try:
            inspect.signature(self._function).bind("row", "base_url", **self._arguments)
            if not inspect.iscoroutinefunction(self._function):
                raise TypeError("it is not async")
        except TypeError as error:
            raise PacelineError(
                f"agent.name: {name} must be async, and take a row and a base URL, "
                f"and then agent.args: {error}"
            ) from None

    def __call__(self, row: Row, urls: list[str]) -> list[EpisodeResult]:
        return self._runner.run(self._run_episodes(row, urls))

    async def _run_episodes(self, row: Row, urls: list[str]) -> list[EpisodeResult]:
        return await asyncio.gather(*(self._run_episode(copy.deepcopy(row), url) for url in urls))

    async def _run_episode(self, row: Row, url: str) -> EpisodeResult:
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                with forks_end_here():
                    returned = await self._function(row, url, **copy.deepcopy(self._arguments))
            return EpisodeResult.of(returned)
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
        return Agent(self._settings)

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
                completions.append(
                    replace(completion, reward=result.reward, scores=result.scores or {})
                )
            if result.error:
                errors.append(result.error)
        return completions, RewardError(errors[0]) if errors else None
