"""Calls a user's agent for each episode of a group."""

import asyncio
import copy
import inspect
import traceback
from dataclasses import dataclass

from paceline.config.schema import AgentConfig
from paceline.data import Row
from paceline.errors import PacelineError
from paceline.plugins.forks import forks_end_here
from paceline.plugins.loader import load_function
from paceline.rewards.veto import as_reward


@dataclass(frozen=True)
class EpisodeResult:
    reward: float | None = None
    """The reward is finite, a veto, or None."""
    error: str = ""
    is_late: bool = False


class Agent:
    """Runs a user's async agent function, with all the episodes of a group at once."""

    required_columns = ambiguous_columns = ()

    def __init__(self, settings: AgentConfig) -> None:
        assert settings.name
        self._function, code = load_function(settings.name, "agent.name")
        self.code, self.sha256 = [code], code.sha256
        self._timeout, self._runner = settings.timeout, asyncio.Runner()
        try:
            inspect.signature(self._function).bind("row", "base_url")
            if not inspect.iscoroutinefunction(self._function):
                raise TypeError
        except TypeError:
            raise PacelineError(
                f"agent.name: {settings.name} must be async, and take a row and a base URL"
            ) from None

    def __call__(self, row: Row, urls: list[str]) -> list[EpisodeResult]:
        async def together() -> list[EpisodeResult]:
            return await asyncio.gather(
                *(self._run_episode(copy.deepcopy(row), url) for url in urls)
            )

        return self._runner.run(together())

    async def _run_episode(self, row: Row, url: str) -> EpisodeResult:
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                with forks_end_here():
                    reward = await self._function(row, url)
            return EpisodeResult(as_reward(reward))
        except (Exception, SystemExit):
            return EpisodeResult(error=traceback.format_exc()[-8000:], is_late=deadline.expired())
