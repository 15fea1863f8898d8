"""Simulates time as a queue of events."""

import heapq
import itertools
from collections.abc import Callable

Action = Callable[[], None]


class Clock:
    """Runs actions at the simulated times for which they are set."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._serials = itertools.count()

    def at(self, moment: float, action: Action) -> None:
        heapq.heappush(self._events, (moment, next(self._serials), action))

    def after(self, seconds: float, action: Action) -> None:
        self.at(self.now + seconds, action)

    def run(self) -> None:
        """Runs the events in the order of their times, until none is left."""
        while self._events:
            self.now, _, action = heapq.heappop(self._events)
            action()


class Pool:
    """Simulates workers that take tasks in the order of their arrival."""

    def __init__(self, clock: Clock, workers: int) -> None:
        self._clock, self._free_at = clock, [0.0] * workers

    def submit(self, seconds: float, then: Action) -> None:
        end = max(self._clock.now, self._free_at[0]) + seconds
        heapq.heapreplace(self._free_at, end)
        self._clock.at(end, then)
