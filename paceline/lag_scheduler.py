"""Decides when a prompt may start and which finished group is trained next. No I/O, no clock.

Step `s` trains version `s-1`. A ticket admitted at version `v` is sampled by `v` or later, so
its deadline is step `v + 1 + max_lag`. The scheduler keeps one invariant: for every step `d`,
the open tickets due by `d` fit into the slots that remain up to `d`. Admission keeps it because
`lead <= max_lag`. Taking keeps it by waiting for a slow group only when nothing else would.
"""

import heapq
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Ticket:
    """Permits sampling one group, with no token older than `min_version`."""

    serial: int
    min_version: int


class LagScheduler:
    """Bounds the staleness of every trained token by `max_lag`, without dropping a group."""

    def __init__(self, batch: int, max_lag: int, lead: int, steps: int, version: int = 0):
        assert 0 <= lead <= max_lag
        self.batch, self._max_lag, self._lead, self._steps = batch, max_lag, lead, steps
        self.version = version
        self._serial = 0
        self._taken = 0
        self._open: Counter[int] = Counter()  # Tickets not yet taken, by min_version.
        self._finished: list[Ticket] = []  # A heap: oldest first.

    @property
    def has_room(self) -> bool:
        batches = min(1 + self._lead, self._steps - self.version)
        return self._taken + self._open.total() < batches * self.batch

    @property
    def slots_left(self) -> int:
        """The whole run will admit at least this many more prompts."""
        return (self._steps - self.version) * self.batch - self._taken - self._open.total()

    @property
    def batch_is_full(self) -> bool:
        return self._taken == self.batch

    def admit(self) -> Ticket:
        assert self.has_room
        self._serial += 1
        self._open[self.version] += 1
        return Ticket(self._serial, self.version)

    def finish(self, ticket: Ticket, oldest_version: int) -> None:
        """Records that the ticket's group has arrived, and its oldest token's version."""
        if oldest_version < ticket.min_version:
            raise ValueError(f"version {oldest_version} is too old for {ticket}")
        heapq.heappush(self._finished, ticket)

    def refund(self, ticket: Ticket) -> None:
        """Frees the slot of a ticket that will bring no group."""
        self._open -= Counter([ticket.min_version])

    def take(self) -> Ticket | None:
        """Returns the next ticket of this step's batch, or None if the trainer must wait."""
        if self.batch_is_full or not self._finished:
            return None
        slots, due = self.batch - self._taken - 1, 0
        for older in range(self.version - self._max_lag, self._finished[0].min_version):
            due += self._open[older]
            if due > slots:
                return None
            slots += self.batch
        ticket = heapq.heappop(self._finished)
        self._open -= Counter([ticket.min_version])
        self._taken += 1
        return ticket

    def advance(self) -> None:
        """Moves on to the next step, once the full batch has been trained."""
        assert self.batch_is_full
        self.version += 1
        self._taken = 0
