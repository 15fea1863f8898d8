"""Simulates the fleet around the real router."""

import functools
from collections.abc import Callable

from paceline.lag_scheduler import Ticket
from paceline.router import ReplicaState, Router
from paceline.simulation.clock import Clock, Pool
from paceline.simulation.inputs import SimulationInputs, Work
from paceline.simulation.replica import Job, SimulatedReplica


class SimulatedFleet:
    """Sends prompts to simulated replicas, and refits all of them at the same moment."""

    def __init__(
        self,
        clock: Clock,
        inputs: SimulationInputs,
        size: int,
        on_group: Callable[[Ticket, Job], None],
    ) -> None:
        self._clock, self._rates, self._on_group = clock, inputs.trainer, on_group
        states = [ReplicaState(capacity=inputs.replica.capacity, version=0) for _ in range(size)]
        self._replicas = {state: SimulatedReplica(clock, inputs.replica) for state in states}
        self._router = Router[ReplicaState, tuple[Ticket, Work]](states)
        self._router.open()
        self._event_loop = Pool(clock, 1)
        self._served = 0
        self._published_at = [0.0]
        self.refit_seconds: list[float] = []
        """The time from each snapshot after version 0 until it, or a later one, was served."""

    def send(self, ticket: Ticket, work: Work) -> None:
        self._router.submit((ticket, work), ticket.min_version)
        self._assign()

    def publish(self) -> None:
        self._published_at.append(self._clock.now)
        if self._served == self._newest - 1:  # Otherwise a refit is under way.
            self._refit()

    def crowd(self, seconds: float) -> None:
        """Slows a lone replica, which is taken to share the learner's device, for `seconds`."""
        if len(self._replicas) == 1:
            next(iter(self._replicas.values())).crowd(seconds)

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
        for state, replica in self._replicas.items():
            state.version = version
            replica.swap(version, self._rates.pause)
        self._router.open()
        self._assign()
        if version < self._newest:
            self._refit()

    def _assign(self) -> None:
        for (ticket, work), state in self._router.assign():
            self._replicas[state].add(Job(work, functools.partial(self._receive, ticket, state)))

    def _receive(self, ticket: Ticket, state: ReplicaState, job: Job) -> None:
        def received() -> None:
            self._router.release(state)
            self._assign()
            self._on_group(ticket, job)

        self._event_loop.submit(self._rates.control, received)
