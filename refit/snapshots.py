"""The sender's copies of the weights: at most two, so training can go on while one is sent."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from paceline.devices import side_stream, synchronize, total_memory
from paceline.v1 import refit_pb2
from refit import delta
from refit.checksum import checksum
from refit.pack import pack, views
from refit.plan import Plan, Weights
from refit.transports import ipc

MAX_DELTA_FRACTION = 1 / 8

OnOwner = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Runs a function on the thread that owns the weights."""


class Reader(Protocol):
    @property
    def is_open(self) -> bool: ...

    def excuse(self) -> None: ...


class Buffer:
    def __init__(self, plan: Plan, device: torch.device, *, pinned: bool) -> None:
        self.flat = torch.zeros(plan.size, dtype=torch.uint8, device=device, pin_memory=pinned)
        self.views = views(plan, self.flat)

    @functools.cached_property
    def ipc_route(self) -> refit_pb2.IpcRoute:
        return ipc.share(self.flat)


@dataclass(eq=False)
class Snapshot:
    version: int
    checksum: str
    buffer: Buffer
    readers: list[Reader] = field(default_factory=list)
    deltas: dict[int, asyncio.Future[Tensor | None]] = field(default_factory=dict)

    @property
    def is_read(self) -> bool:
        return any(reader.is_open for reader in self.readers)


@dataclass(frozen=True)
class Payload:
    snapshot: Snapshot
    data: Tensor
    base: int | None = None
    """Set when `data` is a delta."""

    def start(self, **route: Any) -> refit_pb2.Start:
        delta = None if self.base is None else refit_pb2.Delta(base=self.base, size=len(self.data))
        version, checksum = self.snapshot.version, self.snapshot.checksum
        return refit_pb2.Start(version=version, checksum=checksum, delta=delta, **route)


def snapshot_device(plan: Plan, device: torch.device) -> torch.device:
    """The GPU, unless two snapshots would take over an eighth of it."""
    return device if 2 * plan.size <= total_memory(device) // 8 else torch.device("cpu")


class Snapshots:
    def __init__(self, plan: Plan, device: torch.device, home: torch.device) -> None:
        self._plan, self._device, self._home = plan, device, home
        self._kept: list[Snapshot] = []  # Oldest first.
        self._taking = asyncio.Lock()

    async def take(
        self, version: int, weights: Callable[[], Weights], on_owner: OnOwner, patience: float
    ) -> Snapshot:
        async with self._taking:
            buffer = await self._reclaim(patience) if len(self._kept) == 2 else None
            snapshot = await on_owner(lambda: self._fill(version, weights(), buffer))
            self._kept.append(snapshot)
            return snapshot

    async def payload(self, readers: Iterable[Reader], base: int | None) -> Payload:
        """The newest version, as a delta if `base` is still kept and little has changed.

        The snapshot is not overwritten while `readers` use it, short of excusing them.
        """
        async with self._taking:
            snapshot = self._kept[-1]
            snapshot.readers = [r for r in (*snapshot.readers, *readers) if r.is_open]
            old = next((kept for kept in self._kept if kept.version == base), None)
            if old and old.version not in snapshot.deltas:
                encoding = asyncio.to_thread(self._encode, old.buffer.flat, snapshot.buffer.flat)
                snapshot.deltas[old.version] = asyncio.ensure_future(encoding)
        data = await asyncio.shield(snapshot.deltas[old.version]) if old else None
        return (
            Payload(snapshot, snapshot.buffer.flat)
            if data is None
            else Payload(snapshot, data, base)
        )

    async def _reclaim(self, patience: float) -> Buffer:
        """Frees the older snapshot, unless a slow reader is on it: that one must get to finish."""
        older, newer = self._kept
        await asyncio.gather(*newer.deltas.values())  # They read both buffers.
        deadline = time.monotonic() + patience
        while older.is_read and newer.is_read and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        victim = newer if older.is_read else older
        for reader in victim.readers:
            reader.excuse()
        self._kept.remove(victim)
        self._kept[0].deltas.clear()
        return victim.buffer

    def _fill(self, version: int, weights: Weights, buffer: Buffer | None) -> Snapshot:
        buffer = buffer or Buffer(self._plan, self._home, pinned=self._home != self._device)
        pack(weights, buffer.views)
        if self._home != self._device:
            synchronize(self._device)
        return Snapshot(version, checksum(self._plan, buffer.flat), buffer)

    def _encode(self, old: Tensor, new: Tensor) -> Tensor | None:
        with side_stream(self._home, "delta"):
            data = delta.encode(old, new, int(len(new) * MAX_DELTA_FRACTION))
            synchronize(self._home)
        return data
