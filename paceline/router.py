"""Decides which replica gets each request. It is pure, so the simulator drives it too."""

import bisect
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar


@dataclass(eq=False, kw_only=True)
class ReplicaState:
    """Holds what the router knows of one replica."""

    capacity: int  # In groups. It is 0 for a server that only follows the weights.
    version: int | None = None
    open_for: int = -1  # It takes prompts that ask for this version at most.
    load: int = 0  # Groups in flight.
    generations: int = 0  # Generate calls in flight.
    draining: bool = False
    is_reserved: bool = False  # For held-out prompts, while it stays on their version.


R = TypeVar("R", bound=ReplicaState)
T = TypeVar("T")


class Router(Generic[R, T]):
    """Gives each waiting prompt, most urgent first, to the least loaded replica that can serve it.

    The caller identifies a prompt by any `T`, and calls `assign` after each change.
    """

    def __init__(self, replicas: Collection[R]) -> None:
        """Routes among `replicas`, which may be a live view of a changing fleet."""
        self._replicas = replicas
        self._training: list[tuple[int, T, Collection[R]]] = []
        self._held_out: list[tuple[int, T, Collection[R]]] = []
        self._newest_open = -1

    def submit(
        self, prompt: T, min_version: int, avoid: Collection[R] = (), held_out: bool = False
    ) -> None:
        """Queues a prompt. It goes to a replica in `avoid` only if no other is free."""
        waiting = self._held_out if held_out else self._training
        bisect.insort(waiting, (min_version, prompt, avoid), key=lambda entry: entry[0])

    def has_spread(self, version: int) -> bool:
        """Returns whether every replica that takes training prompts holds `version`."""
        return all(r.version == version or r.is_reserved for r in self._replicas if r.open_for >= 0)

    def open(self) -> None:
        """Lets each replica take prompts for the version that it holds now."""
        for replica in self._replicas:
            if replica.version is not None and replica.capacity and not replica.draining:
                replica.open_for = replica.version
                self._newest_open = max(self._newest_open, replica.version)

    def assign(self) -> Iterator[tuple[T, R]]:
        """Yields each prompt that can start, with its replica, whose slot is held to `release`."""
        yield from self._assign(self._training, is_reserved=False)
        if self._held_out:
            has_own = any(r.is_reserved and not r.draining for r in self._replicas)
            yield from self._assign(self._held_out, is_reserved=has_own)

    def _assign(
        self, waiting: list[tuple[int, T, Collection[R]]], is_reserved: bool
    ) -> Iterator[tuple[T, R]]:
        costed_for = None  # The costs of one prompt also serve the like ones behind it.
        while waiting and waiting[0][0] <= self._newest_open:
            min_version, prompt, avoid = waiting[0]
            if costed_for != (min_version, avoid):
                costed_for = min_version, avoid
                replicas = [r for r in self._replicas if r.is_reserved == is_reserved]
                costs = [_cost(replica, min_version, avoid) for replica in replicas]
            if (least := min(costs, default=math.inf)) == math.inf:
                return  # The prompts behind this one ask for no older version.
            index = costs.index(least)
            replicas[index].load += 1
            del waiting[0]
            yield prompt, replicas[index]
            costs[index] = _cost(replicas[index], min_version, avoid)

    def release(self, replica: R) -> None:
        replica.load -= 1

    def generate_candidates(self) -> Iterator[R]:
        """Yields the replicas to try for a Generate call, least busy first."""
        loaded = [r for r in self._replicas if r.version is not None]
        for replica in sorted(loaded, key=lambda r: r.load + r.generations):
            if replica in self._replicas and not replica.draining:  # It may have left meanwhile.
                yield replica


def _cost(replica: ReplicaState, min_version: int, avoid: Collection[ReplicaState]) -> float:
    if replica.load >= replica.capacity or replica.open_for < min_version or replica.draining:
        return math.inf
    return replica.load / replica.capacity + (1 if replica in avoid else 0)
