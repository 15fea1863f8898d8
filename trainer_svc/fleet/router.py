"""Which replicas there are, and which of them gets the next prompt. No I/O."""

import asyncio
import bisect
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from typing import Any

SPREAD_SECONDS = 0.5
"""How long the first replica with a new version waits for the others, to share the new prompts."""


@dataclass(eq=False)
class ReplicaHandle:
    name: str
    address: str
    stub: Any
    capacity: int
    """In groups. 0 for a server that only follows the weights."""
    version: int | None = None
    checksum: str = ""
    open_for: int = -1
    """It takes prompts that ask for this version at most."""
    load: int = 0
    draining: bool = False
    is_gone: bool = False
    transport: str = ""
    generator: Any = None
    """The stub of its GenerateService."""
    generations: int = 0


@dataclass(order=True)
class _Waiter:
    min_version: int
    serial: int
    avoid: Collection[ReplicaHandle] = field(compare=False)
    assigned: asyncio.Future[ReplicaHandle] = field(compare=False)


class Fleet:
    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaHandle] = {}
        self.newest = 0
        """No replica can hold a later version."""
        self.turn: Callable[[], contextlib.AbstractAsyncContextManager[None]]
        self.turn = contextlib.nullcontext
        """Is held while the engines need their GPUs."""
        self._waiters: list[_Waiter] = []  # Most urgent first.
        self._serials = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def workers(self) -> list[ReplicaHandle]:
        return [replica for replica in self.replicas.values() if replica.capacity]

    @property
    def serving(self) -> list[ReplicaHandle]:
        return [r for r in self.workers if r.version is not None and not r.draining]

    def add(self, replica: ReplicaHandle) -> None:
        self.replicas[replica.name] = replica

    def remove(self, replica: ReplicaHandle) -> None:
        replica.is_gone = True
        del self.replicas[replica.name]
        self._assign()

    def committed(self, replica: ReplicaHandle, version: int, checksum: str) -> None:
        replica.version, replica.checksum = version, checksum
        self.newest = max(self.newest, version)
        if all(other.version == version for other in self.replicas.values() if other.open_for >= 0):
            self._open()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(SPREAD_SECONDS, self._open)

    @contextlib.asynccontextmanager
    async def slot(
        self, min_version: int, avoid: Collection[ReplicaHandle] = ()
    ) -> AsyncIterator[ReplicaHandle]:
        """The least loaded replica that holds `min_version` or later, once there is one.

        This wait alone has no deadline: with no replica, the run waits for one.
        """
        waiter = _Waiter(min_version, next(self._serials), avoid, asyncio.Future())
        bisect.insort(self._waiters, waiter)
        self._assign()
        try:
            async with self.turn():
                yield await waiter.assigned
        finally:
            if waiter.assigned.done() and not waiter.assigned.cancelled():
                waiter.assigned.result().load -= 1
            self._assign()

    def _open(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        for replica in self.serving:
            replica.open_for = replica.version or 0
        self._assign()

    def _assign(self) -> None:
        while self._waiters:
            waiter = self._waiters[0]
            if not waiter.assigned.cancelled():
                able = [
                    replica
                    for replica in self.replicas.values()
                    if replica.open_for >= waiter.min_version
                    and replica.load < replica.capacity
                    and not replica.draining
                ]
                if not able:
                    return  # Those behind it ask for no older version.
                replica = min(able, key=lambda r: (r in waiter.avoid, r.load / r.capacity))
                replica.load += 1
                waiter.assigned.set_result(replica)
            del self._waiters[0]
