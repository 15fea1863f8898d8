"""Keeps the replicas that have joined, and drives the router on the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from paceline.router import ReplicaState, Router

if TYPE_CHECKING:
    from paceline.v1.generate_pb2_grpc import GenerateServiceAsyncStub
    from paceline.v1.rollout_pb2_grpc import RolloutServiceAsyncStub

SPREAD_SECONDS = 0.5
"""The first replica with a new version waits this long for the others, to share the prompts."""


@dataclass(eq=False)
class ReplicaHandle(ReplicaState):
    """Holds the trainer's connection to one replica."""

    name: str
    address: str
    stub: "RolloutServiceAsyncStub"
    generate_stub: "GenerateServiceAsyncStub"
    checksum: str = ""
    transport: str = ""
    devices: Sequence[Any] = ()
    """Each rank has one, as a `Device` message."""
    is_gone: bool = False


class Fleet:
    """Keeps a run's replicas by name, and gives out their slots."""

    def __init__(self) -> None:
        self.replicas: dict[str, ReplicaHandle] = {}
        self.router = Router[ReplicaHandle, asyncio.Future[ReplicaHandle]](self.replicas.values())
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def workers(self) -> list[ReplicaHandle]:
        """These replicas take prompts, unlike the servers that only follow the weights."""
        return [replica for replica in self.replicas.values() if replica.capacity]

    @property
    def serving(self) -> list[ReplicaHandle]:
        return [r for r in self.workers if r.version is not None and not r.draining]

    def add(self, replica: ReplicaHandle) -> None:
        self.replicas[replica.name] = replica
        self._changed.set()

    def remove(self, replica: ReplicaHandle) -> None:
        replica.is_gone = True
        del self.replicas[replica.name]
        self._changed.set()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Returns once `condition` holds. It is tested after each join, refit and departure."""
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def committed(self, replica: ReplicaHandle, version: int, checksum: str) -> None:
        replica.version, replica.checksum = version, checksum
        self._changed.set()
        if self.router.has_spread(version):
            self._open()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(SPREAD_SECONDS, self._open)

    @contextlib.asynccontextmanager
    async def slot(
        self, min_version: int, avoid: Collection[ReplicaHandle] = (), held_out: bool = False
    ) -> AsyncIterator[ReplicaHandle]:
        """Holds a slot on the least loaded replica that has `min_version` or later.

        This wait alone has no deadline: with no replica, the run waits for one.
        """
        assigned = asyncio.Future[ReplicaHandle]()
        self.router.submit(assigned, min_version, avoid, held_out)
        self._assign()
        try:
            yield await assigned
        finally:
            if not assigned.cancel() and not assigned.cancelled():
                self.router.release(assigned.result())
                self._assign()

    @contextlib.contextmanager
    def reserving(self, replicas: Collection[ReplicaHandle]) -> Iterator[None]:
        """Sends the held-out prompts to these replicas alone, and all others elsewhere."""
        for replica in replicas:
            replica.is_reserved = True
        try:
            yield
        finally:
            for replica in replicas:
                replica.is_reserved = False
            self._assign()

    def _open(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self.router.open()
        self._assign()

    def _assign(self) -> None:
        for assigned, replica in self.router.assign():
            if assigned.cancelled():
                self.router.release(replica)
            else:
                assigned.set_result(replica)
