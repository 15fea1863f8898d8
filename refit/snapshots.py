"""The sender's copies of the weights: at most two, so training can go on while one is sent."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from paceline.models.weights import Weights
from paceline.v1 import refit_pb2
from refit.checksum import digest
from refit.store import SnapshotStore
from refit.transports.base import ByteSource

OnOwner = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Runs a function on the thread that owns the weights."""


class Reader(Protocol):
    @property
    def is_open(self) -> bool: ...

    def cancel_without_blame(self) -> None: ...


@dataclass(eq=False)
class Snapshot:
    version: int
    checksum: str
    slot: int
    readers: list[Reader] = field(default_factory=list)
    deltas: dict[int, asyncio.Future[Tensor | None]] = field(default_factory=dict)

    @property
    def is_read(self) -> bool:
        return any(reader.is_open for reader in self.readers)


@dataclass(frozen=True)
class Payload:
    snapshot: Snapshot
    data: ByteSource
    base: int | None = None
    """Set when `data` is a delta."""

    def start(self, **route: Any) -> refit_pb2.Start:
        delta = None if self.base is None else refit_pb2.Delta(base=self.base, size=len(self.data))
        version, checksum = self.snapshot.version, self.snapshot.checksum
        return refit_pb2.Start(version=version, checksum=checksum, delta=delta, **route)


class Snapshots:
    def __init__(self, store: SnapshotStore) -> None:
        self._store = store
        self._kept: list[Snapshot] = []  # Oldest first.
        self._taking = asyncio.Lock()

    async def take(
        self, version: int, weights: Callable[[], Weights], on_owner: OnOwner, patience: float
    ) -> Snapshot:
        async with self._taking:
            slot = await self._reclaim(patience) if len(self._kept) == 2 else len(self._kept)
            sums = await on_owner(lambda: self._store.fill(slot, weights))
            self._kept.append(Snapshot(version, digest(sums), slot))
            return self._kept[-1]

    async def payload(self, readers: Iterable[Reader], base: int | None) -> Payload:
        """The newest version, as a delta if `base` is still kept and little has changed.

        The snapshot is not overwritten while `readers` use it, short of excusing them.
        """
        async with self._taking:
            snapshot = self._kept[-1]
            snapshot.readers = [r for r in (*snapshot.readers, *readers) if r.is_open]
            old = next((kept for kept in self._kept if kept.version == base), None)
            if old and old.version not in snapshot.deltas:
                encoding = asyncio.to_thread(self._store.delta, old.slot, snapshot.slot)
                snapshot.deltas[old.version] = asyncio.ensure_future(encoding)
        data = await asyncio.shield(snapshot.deltas[old.version]) if old else None
        return (
            Payload(snapshot, self._store.data(snapshot.slot))
            if data is None
            else Payload(snapshot, data, base)
        )

    async def _reclaim(self, patience: float) -> int:
        """Frees the older snapshot, unless a slow reader is on it: that one must get to finish."""
        older, newer = self._kept
        await asyncio.gather(*newer.deltas.values())  # They read both slots.
        deadline = time.monotonic() + patience
        while older.is_read and newer.is_read and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        victim = newer if older.is_read else older
        for reader in victim.readers:
            reader.cancel_without_blame()
        self._kept.remove(victim)
        self._kept[0].deltas.clear()
        return victim.slot
