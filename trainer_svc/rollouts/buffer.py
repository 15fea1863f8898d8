"""Drives the scheduler and the ledger with real prompts and real groups."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from paceline.errors import PacelineError
from paceline.lag_scheduler import LagScheduler, Ticket
from paceline.types import Group, Prompt
from trainer_svc.rollouts.client import PromptFailedError, RolloutClient
from trainer_svc.rollouts.ledger import Ledger, Outcome
from trainer_svc.rollouts.prompts import Prompts
from trainer_svc.rollouts.submissions import Submissions

log = logging.getLogger(__name__)

MAX_FAILED_PROMPTS_A_STEP = 16
ADMITTED_AT_ONCE = 16


class RolloutBuffer:
    def __init__(
        self,
        scheduler: LagScheduler,
        ledger: Ledger,
        prompts: Prompts,
        sampler: RolloutClient,
        refills: int = 0,
    ) -> None:
        """`refills` is how many flat groups one step may replace."""
        self.ledger, self._refills, self._has_warned = ledger, refills, False
        self.filtered: list[Group] = []
        """What the current step has replaced."""
        self.scheduler, self.prompts, self._sampler = scheduler, prompts, sampler
        self.submissions: Submissions | None = None
        self._in_flight: dict[asyncio.Task[Group], tuple[Ticket, Prompt]] = {}
        self._completed: asyncio.Queue[asyncio.Task[Group] | Exception] = asyncio.Queue()
        self._later: asyncio.Handle | None = None
        self._finished: dict[Ticket, Group] = {}
        self._failures = 0
        self.waited = 0.0
        """Seconds that the current step has been blocked on rollouts."""

    def admit(self) -> None:
        """Starts as many prompts as the lag allows, a few at each turn of the event loop.

        Tokenising a large batch at once would hold up the refit, the learner and the heartbeats.
        """
        if self._later:
            return
        for _ in range(ADMITTED_AT_ONCE):
            if not self.scheduler.has_room:
                return
            ticket, prompt = self.scheduler.admit(), self._draw()
            task = asyncio.create_task(self._sampler.sample(prompt, ticket.min_version))
            task.add_done_callback(self._completed.put_nowait)
            self._in_flight[task] = ticket, prompt
        self._later = asyncio.get_running_loop().call_soon(self._admit_more)

    async def batch(self) -> AsyncIterator[Group]:
        """The groups of the current step, as they become available."""
        self.waited, self.filtered = 0.0, []
        while not self.scheduler.batch_is_full:
            while not self._completed.empty():
                self._land(self._completed.get_nowait())
            if ticket := self.scheduler.take():
                yield self._finished.pop(ticket)
            else:
                began = time.monotonic()
                self._land(await self._completed.get())
                self.waited += time.monotonic() - began

    def advance(self, trained: list[Group]) -> None:
        for group in trained:
            self.ledger.settle(group.prompt.epoch, group.prompt.id, "trained")
        self._failures = 0
        self.scheduler.advance()
        self._admit_or_defer_error()

    def close(self) -> None:
        if self._later:
            self._later.cancel()
        for task in self._in_flight:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Seen, so asyncio need not report it.

    def _admit_more(self) -> None:
        self._later = None
        self._admit_or_defer_error()

    def _admit_or_defer_error(self) -> None:
        """Leaves a bad row's error to the next `batch`, so that it cannot cut a step in half."""
        try:
            self.admit()
        except Exception as error:
            self._completed.put_nowait(error)

    def _draw(self) -> Prompt:
        while True:  # Prompts.check has found one that fits.
            epoch, row = self.ledger.draw()
            source = self.prompts if row < len(self.prompts.rows) else self.submissions
            assert source
            if prompt := source.get(epoch, row):
                return prompt
            level = logging.INFO if self.ledger.outcomes["skipped"] else logging.WARNING
            log.log(level, "Skipping prompt %d: it does not fit in model.max_length", row)
            self.ledger.settle(epoch, row, "skipped")

    def _land(self, task: asyncio.Task[Group] | Exception) -> None:
        if isinstance(task, Exception):
            raise task
        ticket, prompt = self._in_flight.pop(task)
        try:
            group = task.result()
        except PromptFailedError as error:
            self._failures += 1
            if self._failures > MAX_FAILED_PROMPTS_A_STEP:
                raise PacelineError(f"too many prompts failed in one step; {error}") from None
            log.warning("Giving up: %s", error)
            self._replace(ticket, prompt, "failed")
            return
        if group.is_flat and len(self.filtered) < self._refills:
            self.filtered.append(group)
            self._replace(ticket, prompt, "filtered")
            return
        if group.is_flat and self._refills and not self._has_warned:
            log.warning("Too few groups have unequal rewards to fill a step within its refills")
            self._has_warned = True
        self._finished[ticket] = group
        self.scheduler.finish(ticket, group.oldest_version)

    def _replace(self, ticket: Ticket, prompt: Prompt, outcome: Outcome) -> None:
        self.ledger.settle(prompt.epoch, prompt.id, outcome)
        self.scheduler.refund(ticket)
        self.admit()
