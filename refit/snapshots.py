"""Keeps at most two copies of the weights, so that training can go on while one is sent."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from paceline.models.weights import Weights
from refit.checksum import digest
from refit.delivery import Delivery, Payload
from refit.store import SnapshotStore

OnOwner = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Runs a function on the thread that owns the weights."""


@dataclass(eq=False)
class Snapshot:
    version: int
    checksum: str
    slot: int
    readers: list[Delivery] = field(default_factory=list)
    deltas: dict[int, asyncio.Future[list[int] | None]] = field(default_factory=dict)

    @property
    def is_being_read(self) -> bool:
        return any(reader.is_open for reader in self.readers)


class Snapshots:
    """Decides which slot a new version overwrites, and hands out payloads of the newest."""

    def __init__(self, store: SnapshotStore, use_deltas: bool) -> None:
        self.store, self._use_deltas = store, use_deltas
        self.version: int | None = None
        """The newest version that was published."""
        self._kept: list[Snapshot] = []  # The oldest comes first.
        self._lock = asyncio.Lock()
        self._published, self._reader_closed = asyncio.Event(), asyncio.Event()

    async def take(
        self, version: int, weights: Callable[[], Weights], on_owner: OnOwner, patience: float
    ) -> Snapshot:
        async with self._lock:
            slot = await self._reclaim(patience) if len(self._kept) == 2 else len(self._kept)
            sums = await on_owner(lambda: self.store.fill(slot, weights))
            self._kept.append(Snapshot(version, digest(sums), slot))
            self.version = version
            self._published.set()
            self._published = asyncio.Event()
            return self._kept[-1]

    async def wait_for_next(self) -> None:
        await self._published.wait()

    async def payload(self, readers: list[Delivery], allow_delta: bool = True) -> Payload:
        """Returns the newest version, as a delta if the readers share a base that is still kept.

        The snapshot is not overwritten while they use it, short of cancelling them.
        """
        bases = {r.ready.base if r.ready.HasField("base") else None for r in readers}
        base = bases.pop() if allow_delta and self._use_deltas and len(bases) == 1 else None
        for reader in readers:
            reader.on_close(self._reader_closed.set)
        async with self._lock:
            new = self._kept[-1]
            new.readers = [reader for reader in (*new.readers, *readers) if reader.is_open]
            old = next((kept for kept in self._kept if kept.version == base), None)
            if old and old.version not in new.deltas:
                encoding = asyncio.to_thread(self.store.encode, new.slot, old.slot)
                new.deltas[old.version] = asyncio.ensure_future(encoding)
        parts = self.store.parts
        if old and (found := await asyncio.shield(new.deltas[old.version])):
            sizes = dict(zip(parts, found, strict=True))
            return Payload(new.version, new.checksum, sizes, new.slot, base, old.slot)
        return Payload(new.version, new.checksum, {part: part.size for part in parts}, new.slot)

    async def _reclaim(self, patience: float) -> int:
        """Frees the older snapshot, unless a slow reader is on it: that one must get to finish."""
        older, newer = self._kept
        await asyncio.gather(*newer.deltas.values())  # They read both slots.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while older.is_being_read and newer.is_being_read:
                    self._reader_closed.clear()
                    await self._reader_closed.wait()
        victim = newer if older.is_being_read else older
        for reader in victim.readers:
            reader.cancel_without_blame()
        self._kept.remove(victim)
        self._kept[0].deltas.clear()
        return victim.slot
