"""A simulated fleet: who gets the next prompt, and when a new version is served."""

import functools
from collections import deque
from collections.abc import Callable

from paceline.lag_scheduler import Ticket
from paceline.simulation.clock import Clock, Pool
from paceline.simulation.inputs import SimulationInputs, Work
from paceline.simulation.replica import Job, SimulatedReplica


class SimulatedFleet:
    def __init__(
        self,
        clock: Clock,
        inputs: SimulationInputs,
        size: int,
        on_group: Callable[[Ticket, Job], None],
    ) -> None:
        self._clock, self._rates, self._on_group = clock, inputs.trainer, on_group
        self._replicas = [SimulatedReplica(clock, inputs.replica) for _ in range(size)]
        self._loads, self._capacity = [0] * size, inputs.replica.capacity
        self._waiting: deque[tuple[Ticket, Work]] = deque()
        self._event_loop = Pool(clock, 1)
        self._served = 0
        self._published_at = [0.0]
        self.refit_seconds: list[float] = []
        """For each version from 1: from its snapshot until it, or a later one, was served."""

    def send(self, ticket: Ticket, work: Work) -> None:
        self._waiting.append((ticket, work))
        self._assign()

    def publish(self) -> None:
        self._published_at.append(self._clock.now)
        if self._served == self._newest - 1:  # Otherwise a refit is under way.
            self._refit()

    def crowd(self, seconds: float) -> None:
        """Only a lone replica is taken to share the learner's device."""
        if len(self._replicas) == 1:
            self._replicas[0].crowd(seconds)

    @property
    def _newest(self) -> int:
        return len(self._published_at) - 1

    def _refit(self) -> None:
        seconds = self._rates.refit + self._rates.refit_each * len(self._replicas)
        self._clock.after(seconds, functools.partial(self._commit, self._newest))

    def _commit(self, version: int) -> None:
        covered = self._published_at[self._served + 1 : version + 1]
        self.refit_seconds += [self._clock.now - moment for moment in covered]
        self._served = version
        for replica in self._replicas:
            replica.swap(version, self._rates.pause)
        self._assign()
        if version < self._newest:
            self._refit()

    def _assign(self) -> None:
        while self._waiting and self._waiting[0][0].min_version <= self._served:
            if (least := min(self._loads)) == self._capacity:
                return
            index, (ticket, work) = self._loads.index(least), self._waiting.popleft()
            self._loads[index] += 1
            self._replicas[index].add(Job(work, functools.partial(self._receive, ticket, index)))

    def _receive(self, ticket: Ticket, index: int, job: Job) -> None:
        def received() -> None:
            self._loads[index] -= 1
            self._assign()
            self._on_group(ticket, job)

        self._event_loop.submit(self._rates.control, received)
