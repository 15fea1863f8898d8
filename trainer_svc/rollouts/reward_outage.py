"""Tells a reward that is down from one that fails on a prompt, and waits for it to come back."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from paceline.errors import PacelineError
from paceline.types import Group

log = logging.getLogger(__name__)

MAX_UNSCORED_IN_A_ROW = 8
MAX_RETRIES = 3
FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.5, 15.0
UNPROVEN_PATIENCE_SECONDS = 15.0
"""A reward that has never worked is more likely broken than down, so it gets only this long."""

Attempt = Callable[[], Awaitable[Group]]
"""Samples and scores one prompt."""


@dataclass
class _Outage:
    """The failures since the reward last scored a group."""

    began: float = field(default_factory=time.monotonic)
    failures: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    probing: asyncio.Task[None] | None = None


class RewardRetrier:
    """Holds each group whose reward failed until the reward works again, and then retries it.

    Meanwhile it probes the reward with the last prompt that was scored. If nothing else fails,
    the fault lies with the group's own prompt, and the group stays unscored.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._known_good: Attempt | None = None
        self._outage: _Outage | None = None
        self._unscored_in_a_row = 0

    async def scored(self, attempt: Attempt) -> Group:
        """Returns the attempt's group, scored if it can be. Raises if the reward stays down."""
        group = await attempt()
        for _ in range(MAX_RETRIES):
            if not (_has_failed(group) and await self._sit_out(attempt)):
                break
            group = await attempt()
        self._count(attempt, group)
        return group

    async def _sit_out(self, attempt: Attempt) -> bool:
        """Waits for the reward to work, and returns whether a retry is then worth while."""
        outage = self._outage = self._outage or _Outage()
        outage.failures += 1
        if not outage.probing or outage.probing.cancelled():
            outage.probing = asyncio.create_task(self._probe(outage, attempt))
        ending = asyncio.create_task(outage.ended.wait())
        try:
            await asyncio.wait([outage.probing, ending], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ending.cancel()
            outage.probing.cancel()  # Its waiters all end together, with the outage or the run.
        if not outage.ended.is_set():
            outage.probing.result()
        return outage.ended.is_set() and outage.failures > 1

    async def _probe(self, outage: _Outage, fallback: Attempt) -> None:
        """Tries the reward at growing intervals, until it works or the patience is spent."""
        attempt, delay = self._known_good or fallback, FIRST_DELAY_SECONDS
        patience = self._patience
        if not self._known_good:
            patience = min(patience, UNPROVEN_PATIENCE_SECONDS)
        while _has_failed(group := await attempt()):
            outage.failures += 1
            if (left := outage.began + patience - time.monotonic()) <= 0:
                if self._known_good:
                    error = group.reward_error.rstrip()
                    raise PacelineError(f"the reward has failed for {patience:g} s:\n{error}")
                return
            if delay == FIRST_DELAY_SECONDS:
                log.warning(
                    "The reward is failing, and is retried for %g s: %s", patience, _cause(group)
                )
            await asyncio.sleep(min(delay, left))
            delay = min(2 * delay, MAX_DELAY_SECONDS)
        self._succeeded(attempt)

    def _succeeded(self, attempt: Attempt) -> None:
        self._known_good = attempt
        if self._outage:
            self._outage.ended.set()
            self._outage = None

    def _count(self, attempt: Attempt, group: Group) -> None:
        if _has_failed(group):
            self._unscored_in_a_row += 1
        else:
            self._unscored_in_a_row = 0
            self._succeeded(attempt)
        if self._unscored_in_a_row >= MAX_UNSCORED_IN_A_ROW:
            count, error = self._unscored_in_a_row, group.reward_error.rstrip()
            raise PacelineError(f"the reward failed on {count} groups in a row:\n{error}")
        if group.reward_error:
            log.warning("The reward failed on prompt %d: %s", group.prompt.id, _cause(group))


def _has_failed(group: Group) -> bool:
    return bool(group.reward_error) and not group.rewards


def _cause(group: Group) -> str:
    return group.reward_error.rstrip().rpartition("\n")[2]
