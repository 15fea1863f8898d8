"""Simulates a replica: continuous batching, then scoring."""

import functools
import heapq
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from paceline.simulation.clock import Clock, Pool
from paceline.simulation.inputs import ReplicaRates, Work


@dataclass(eq=False)
class Job:
    """Tracks a group in flight on a simulated replica."""

    work: Work
    on_done: Callable[["Job"], None]
    unfinished: int = 0
    first_version: int = 0
    summed_versions: float = 0.0  # Over its sampled tokens.


class SimulatedReplica:
    """All running completions gain a token a step, so one count of steps tracks them all."""

    def __init__(self, clock: Clock, rates: ReplicaRates) -> None:
        self._clock, self._rates, self._scorers = clock, rates, Pool(clock, rates.scorers)
        self._waiting: deque[Job] = deque()
        self._running: list[tuple[float, int, Job]] = []  # A heap, by the step that ends each.
        self._steps, self._counted_until = 0.0, 0.0
        self._serials, self._timer, self._version = itertools.count(), -1, 0
        self._learners = 0  # A count, as one span may begin at the moment that another ends.

    def add(self, job: Job) -> None:
        self._count_steps()
        self._waiting.append(job)
        self._schedule()

    def swap(self, version: int, pause: float) -> None:
        self._count_steps()
        for end, _, job in self._running:
            job.summed_versions += (version - self._version) * (end - self._steps)
        self._version = version
        self._counted_until += pause
        self._schedule()

    def crowd(self, seconds: float) -> None:
        """Slows decoding for `seconds`, while the learner works on the same device."""
        if self._rates.crowding:
            self._add_learners(1)
            self._clock.after(seconds, functools.partial(self._add_learners, -1))

    def _add_learners(self, count: int) -> None:
        self._count_steps()
        self._learners += count
        self._schedule()

    @property
    def _step_seconds(self) -> float:
        alone = self._rates.decode + self._rates.decode_each * len(self._running)
        return alone + self._rates.crowding * self._learners

    def _count_steps(self) -> None:
        if (passed := self._clock.now - self._counted_until) > 0:
            self._steps += passed / self._step_seconds if self._running else 0
            self._counted_until = self._clock.now

    def _schedule(self) -> None:
        """Starts what fits, and sets the timer for the next completion's end."""
        while self._waiting and self._fits(self._waiting[0]):
            job = self._waiting.popleft()
            job.unfinished, job.first_version = len(job.work.lengths), self._version
            job.summed_versions = self._version * sum(job.work.lengths)
            for length in job.work.lengths:
                heapq.heappush(self._running, (self._steps + length, next(self._serials), job))
        if self._running:
            self._timer = next(self._serials)
            left = max(self._running[0][0] - self._steps, 0) * self._step_seconds
            finish = functools.partial(self._finish_completions, self._timer)
            self._clock.at(self._counted_until + left, finish)

    def _fits(self, job: Job) -> bool:
        """Returns whether the whole group can start. An idle engine takes a group of any size."""
        running = len(self._running)
        return not running or running + len(job.work.lengths) <= self._rates.max_running

    def _finish_completions(self, timer: int) -> None:
        if timer != self._timer:  # The batch has changed since it was set.
            return
        self._steps, self._counted_until = self._running[0][0], self._clock.now
        while self._running and self._running[0][0] <= self._steps:
            job = heapq.heappop(self._running)[2]
            job.unfinished -= 1
            if not job.unfinished:
                self._scorers.submit(self._rates.score, functools.partial(self._answer, job))
        self._schedule()

    def _answer(self, job: Job) -> None:
        self._clock.after(job.work.delay, lambda: job.on_done(job))
