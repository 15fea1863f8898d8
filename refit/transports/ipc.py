"""With CUDA IPC, a receiver on the sender's GPU reads the snapshot where it lies."""

from collections.abc import Iterator, Sequence

import grpc
import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.v1 import refit_pb2 as pb
from refit.delivery import Delivery
from refit.store import LocalSnapshotStore
from refit.transports.base import ReceivingHalf, SenderContext, SendingHalf, Source

_MAPPINGS_KEPT = 2  # A sender has two snapshots, and mapping one takes milliseconds.


class IpcSender(SendingHalf):
    """Sends only a handle to the snapshot's memory, so nothing is copied on this side."""

    def __init__(self, context: SenderContext) -> None:
        self._snapshots, self._is_wanted = context.snapshots, context.settings.transport == "ipc"
        self._routes: dict[int, pb.IpcRoute] = {}  # Each slot is shared once, by its address.

    def reaches(self, gpu: str) -> bool:
        store = self._snapshots.store
        # Only a replica's rank 0 maps the snapshot, and it would have to hand the other shares on.
        return bool(gpu) and gpu == store.gpu and (len(store.parts) == 1 or self._is_wanted)

    async def send(self, delivery: Delivery) -> pb.Committed:
        payload = await self._snapshots.payload([delivery], allow_delta=False)
        assert isinstance(self._snapshots.store, LocalSnapshotStore)
        flat = self._snapshots.store.slots[payload.slot]
        if flat.data_ptr() not in self._routes:
            self._routes[flat.data_ptr()] = _share(flat)
        await delivery.start(payload, ipc=self._routes[flat.data_ptr()])
        return await delivery.committed()


def _share(flat: Tensor) -> pb.IpcRoute:
    _, handle, size, offset, counter, counter_offset, _, _ = flat.untyped_storage()._share_cuda_()
    return pb.IpcRoute(
        memory_handle=handle,
        size=size,
        offset=offset,
        counter_handle=counter,
        counter_offset=counter_offset,
    )


class IpcReceiver(ReceivingHalf):
    """Its mappings keep a dead sender's memory alive, so it is dropped along with the sender."""

    def __init__(self, source: Source, device: torch.device) -> None:
        super().__init__(source, device)
        self._mapped: dict[bytes, Tensor] = {}

    def open(self, start: pb.Start, context: grpc.aio.ServicerContext) -> "IpcTransfer":
        return IpcTransfer(start.ipc, self)

    def map(self, route: pb.IpcRoute) -> Tensor:
        key = route.SerializeToString()
        if key not in self._mapped:
            if len(self._mapped) == _MAPPINGS_KEPT:
                self._mapped.clear()
            torch.cuda.init()
            # No event is needed: the sender waits for its snapshot before it offers it.
            storage = torch.UntypedStorage._new_shared_cuda(
                self._device.index, route.memory_handle, route.size, route.offset,
                route.counter_handle, route.counter_offset, b"", False,
            )  # fmt: skip
            self._mapped[key] = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
        return self._mapped[key]


class IpcTransfer:
    """Reads a payload in the sender's memory."""

    def __init__(self, route: pb.IpcRoute, receiver: IpcReceiver) -> None:
        self._route, self._receiver, self._aborted = route, receiver, False

    def mapped(self) -> Tensor:
        return self._receiver.map(self._route)

    def buckets(self, share: int, parts: Sequence[int], bucket_size: int) -> Iterator[Tensor]:
        flat, size = self.mapped(), sum(parts)
        for bucket in flat[share * size : (share + 1) * size].split(bucket_size):
            if self._aborted:
                raise PacelineError("the transfer was aborted")
            yield bucket

    def abort(self) -> None:
        self._aborted = True
