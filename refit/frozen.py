"""Under LoRA, sends each replica the frozen weights once, before its first adapters."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from paceline.models.weights import Weights
from paceline.v1 import refit_pb2 as pb
from refit.checksum import Checksum, bucket_sums
from refit.delivery import Delivery, Peer
from refit.flatten import flatten_part
from refit.plan import Part, Plan
from refit.snapshots import Snapshot, Snapshots
from refit.store import LocalSnapshotStore
from refit.transports.base import SenderContext
from refit.transports.ipc import IpcSender
from refit.transports.stream import StreamSender

_CPU = torch.device("cpu")


class ResidentStore(LocalSnapshotStore):
    """Is the buffer that the learner itself computes with, so a replica on its GPU can too."""

    def __init__(self, plan: Plan, flat: Tensor) -> None:
        super().__init__(plan, flat.device, flat.device)
        self.slots[0], self._payloads[0, None] = flat, {self.parts[0]: flat}

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        return bucket_sums(self.plan, self.slots[0], self.home)


class ReadingStore(LocalSnapshotStore):
    """Keeps no bytes. It reads each tensor when it is sent, so a model of any size can be."""

    def __init__(self, plan: Plan, read: Callable[[str], Tensor]) -> None:
        super().__init__(plan, _CPU, _CPU)
        self._read = functools.lru_cache(2)(read)  # A tensor may span many reads.

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        total, size = Checksum(), self.plan.bucket_size
        for part in self.parts:
            for start in range(0, part.size, size):
                total.update(torch.from_numpy(self.read(slot, None, part, start, start + size)))
        return total.sums()

    def read(self, slot: int, base: int | None, part: Part, start: int, stop: int) -> np.ndarray:
        wanted = replace(part, start=part.start + start, size=min(stop, part.size) - start)
        return flatten_part(self.plan, self._read, wanted).numpy()


class FrozenSender:
    """Delivers the frozen weights by CUDA IPC where that reaches, and else by the gRPC stream."""

    def __init__(self, incarnation: str, store: LocalSnapshotStore, context: SenderContext) -> None:
        self._offer = pb.Offer(incarnation=incarnation, plan=store.plan.to_proto(), frozen=True)
        self._snapshots, self._timeout = Snapshots(store, False), context.settings.timeout
        context = replace(context, snapshots=self._snapshots)
        self._ipc, self._stream = IpcSender(context), StreamSender(context)
        self._summed: asyncio.Task[Snapshot] | None = None

    async def deliver(self, peer: Peer) -> None:
        """Returns once the peer has them. One that joins the same trainer again has them still."""
        if not self._summed:
            self._summed = asyncio.create_task(self._snapshots.take(0, list, asyncio.to_thread, 0))
        await asyncio.shield(self._summed)
        is_beside = peer.transport == "ipc" and self._snapshots.store.gpu
        with contextlib.closing(Delivery(peer, self._offer, self._timeout)) as delivery:
            await delivery.offer()
            if not delivery.ready.HasField("base"):
                await (self._ipc if is_beside else self._stream).send(delivery)
