"""Drives the lag scheduler and the ledger with real prompts and real groups."""

import asyncio
import logging
import statistics
import time
from collections.abc import AsyncIterator, Mapping

from paceline.errors import PacelineError
from paceline.lag_scheduler import LagScheduler, Ticket
from paceline.types import Group, Prompt, prompt_name
from trainer_svc.metrics.jsonl import RolloutStats
from trainer_svc.rollouts.client import PromptFailedError, RolloutClient
from trainer_svc.rollouts.ledger import Outcome
from trainer_svc.rollouts.mix import Mix
from trainer_svc.rollouts.prompts import Prompts
from trainer_svc.rollouts.submissions import Submissions

log = logging.getLogger(__name__)

MAX_FAILED_PROMPTS_A_STEP = 16
ADMITTED_AT_ONCE = 16


class RolloutBuffer:
    """Keeps as many prompts in flight as the lag allows, and hands out their groups by step."""

    def __init__(
        self,
        scheduler: LagScheduler,
        ledger: Mix,
        prompts: Mapping[str, Prompts],
        client: RolloutClient,
        refills: int = 0,
        submissions: Submissions | None = None,
    ) -> None:
        """Each step may replace up to `refills` flat groups."""
        self.scheduler, self.ledger, self._client = scheduler, ledger, client
        self._prompts, self._submissions = prompts, submissions
        self._refills, self._has_warned = refills, False
        self._in_flight: dict[asyncio.Task[Group], tuple[Ticket, Prompt]] = {}
        self._completed: asyncio.Queue[asyncio.Task[Group] | Exception] = asyncio.Queue()
        self._next_admission: asyncio.Handle | None = None
        self._finished: dict[Ticket, Group] = {}
        # These three are of the current step.
        self._filtered: list[Group] = []
        self._failures, self._waited = 0, 0.0

    @property
    def step(self) -> int:
        """The run's last finished step, which is also the version of the learner's weights."""
        return self.scheduler.version

    @property
    def room_for_submissions(self) -> int:
        return self.scheduler.slots_left - self.ledger.waiting

    def has_backlog(self) -> bool:
        """Returns whether a quarter of a step's groups are waiting for the learner."""
        return 4 * (len(self._finished) + self._completed.qsize()) >= self.scheduler.batch

    def stats(self) -> RolloutStats:
        return RolloutStats(self._filtered, self._waited, self.ledger.outcomes)

    def admit(self) -> None:
        """Starts as many prompts as the lag allows, a few in each pass of the event loop.

        Tokenising a large batch at once would hold up the refit, the learner and the heartbeats.
        """
        if self._next_admission:
            return
        for _ in range(ADMITTED_AT_ONCE):
            if not self.scheduler.has_room:
                return
            ticket, prompt = self.scheduler.admit(), self._next_prompt()
            task = asyncio.create_task(self._client.sample(prompt, ticket.min_version))
            task.add_done_callback(self._completed.put_nowait)
            self._in_flight[task] = ticket, prompt
        self._next_admission = asyncio.get_running_loop().call_soon(self._admit_more)

    async def next_batch(self) -> AsyncIterator[Group]:
        """Yields the groups of the next step, as they become available."""
        timeline = self._client.timeline
        timeline.begin("wait")
        self._waited, self._filtered = 0.0, []
        while not self.scheduler.batch_is_full:
            while not self._completed.empty():
                self._collect(self._completed.get_nowait())
            if ticket := self.scheduler.take():
                timeline.begin("learn")
                yield self._finished.pop(ticket)
                timeline.begin("wait")
            else:
                began = time.monotonic()
                self._collect(await self._completed.get())
                self._waited += time.monotonic() - began
        timeline.mark_batch_complete()

    def advance(self, trained: list[Group]) -> None:
        """Finishes the step, and starts the prompts that its new version makes room for."""
        for group in trained:
            self._settle(group.prompt, "trained", _mean_reward(group))
        self._failures = 0
        self.scheduler.advance()
        self._admit_or_defer_error()

    def close(self) -> None:
        if self._next_admission:
            self._next_admission.cancel()
        for task in self._in_flight:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Seen, so asyncio need not report it.

    def _admit_more(self) -> None:
        self._next_admission = None
        self._admit_or_defer_error()

    def _admit_or_defer_error(self) -> None:
        """Leaves a bad row's error to `next_batch`, so that it cannot cut a step in half."""
        try:
            self.admit()
        except Exception as error:
            self._completed.put_nowait(error)

    def _next_prompt(self) -> Prompt:
        while True:  # Prompts.check has found one that fits.
            name, epoch, row = self.ledger.draw()
            if row < len(self._prompts[name].rows):
                prompt = self._prompts[name].get(epoch, row)
            else:
                assert self._submissions
                prompt = self._submissions.get(name, row)
            if prompt:
                return prompt
            level = logging.INFO if self.ledger.outcomes["skipped"] else logging.WARNING
            skipped = prompt_name(name, row)
            log.log(level, "Skipping %s: it does not fit in model.max_length", skipped)
            self.ledger.settle(name, epoch, row, "skipped")

    def _collect(self, task: asyncio.Task[Group] | Exception) -> None:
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
        if group.is_flat and len(self._filtered) < self._refills:
            self._filtered.append(group)
            self._replace(ticket, prompt, "filtered", _mean_reward(group))
            return
        if group.is_flat and self._refills and not self._has_warned:
            log.warning("Too few groups have unequal rewards to fill a step within its refills")
            self._has_warned = True
        self._finished[ticket] = group
        self.scheduler.finish(ticket, group.oldest_version)

    def _replace(
        self, ticket: Ticket, prompt: Prompt, outcome: Outcome, reward: float | None = None
    ) -> None:
        self._settle(prompt, outcome, reward)
        self.scheduler.refund(ticket)
        self.admit()

    def _settle(self, prompt: Prompt, outcome: Outcome, reward: float | None) -> None:
        self.ledger.settle(prompt.environment, prompt.epoch, prompt.id, outcome, reward)


def _mean_reward(group: Group) -> float | None:
    """Returns None unless every completion is scored. The mean of equal rewards is that reward."""
    rewards = group.rewards
    if len(rewards) < len(group.completions):
        return None
    return max(min(rewards), statistics.fmean(rewards))
