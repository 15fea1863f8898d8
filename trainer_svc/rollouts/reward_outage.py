"""Tells a reward that is down from one that fails on a prompt, and waits for it to come back."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable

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


class RewardRetrier:
    """Holds each group whose reward failed until the reward works again, and then retries it.

    It probes the reward with the last prompt that was scored. If a group fails twice while that
    prompt never does, the fault lies with the group's own prompt, and the group stays unscored.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._known_good: Attempt | None = None
        self._probe: asyncio.Task[bool] | None = None
        self._failed_probes = self._unscored_in_a_row = self._waiters = 0
        self._is_given_up = False

    async def scored(self, attempt: Attempt) -> Group:
        """Returns the attempt's group, scored if it can be. Raises if the reward stays down."""
        failed_probes, group = self._failed_probes, await attempt()
        first_error = group.reward_error
        for retry in range(MAX_RETRIES):
            if not (_has_failed(group) and await self._wait_until_it_works(attempt)):
                break
            if retry and self._failed_probes == failed_probes:
                break
            failed_probes, group = self._failed_probes, await attempt()
        self._count(attempt, group)
        return dataclasses.replace(group, reward_error=group.reward_error or first_error)

    async def _wait_until_it_works(self, attempt: Attempt) -> bool:
        """Shares one probe among all waiters. Returns False if the reward has never worked."""
        if self._is_given_up and not self._known_good:
            return False
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._back_off(attempt))
        self._waiters += 1
        try:
            return await asyncio.shield(self._probe)  # An evaluation may be dropped as others wait.
        finally:
            self._waiters -= 1
            if not self._waiters:
                self._probe.cancel()
                self._probe = None

    async def _back_off(self, fallback: Attempt) -> bool:
        """Tries the reward at growing intervals, until it works or the patience is spent."""
        began, delay = time.monotonic(), FIRST_DELAY_SECONDS
        while _has_failed(group := await (self._known_good or fallback)()):
            self._failed_probes += 1
            patience = self._patience
            if not self._known_good:
                patience = min(patience, UNPROVEN_PATIENCE_SECONDS)
            if (left := began + patience - time.monotonic()) <= 0:
                if self._known_good:
                    error = group.reward_error.rstrip()
                    raise PacelineError(f"the reward has failed for {patience:g} s:\n{error}")
                self._is_given_up = True
                return False
            if delay == FIRST_DELAY_SECONDS:
                cause = _cause(group)
                log.warning("The reward is failing, and is retried for %g s: %s", patience, cause)
            await asyncio.sleep(min(delay, left))
            delay = min(2 * delay, MAX_DELAY_SECONDS)
        return True

    def _count(self, attempt: Attempt, group: Group) -> None:
        if _has_failed(group):
            self._unscored_in_a_row += 1
        else:
            self._known_good, self._unscored_in_a_row = attempt, 0
        if self._unscored_in_a_row >= MAX_UNSCORED_IN_A_ROW:
            count, error = self._unscored_in_a_row, group.reward_error.rstrip()
            raise PacelineError(f"the reward failed on {count} groups in a row:\n{error}")
        if group.reward_error:
            log.warning("The reward failed on %s: %s", group.prompt, _cause(group))


def _has_failed(group: Group) -> bool:
    return bool(group.reward_error) and not group.rewards


def _cause(group: Group) -> str:
    return group.reward_error.rstrip().rpartition("\n")[2]
