"""CUDA IPC: a receiver on the sender's GPU reads the snapshot where it lies."""

from collections.abc import Iterator

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.v1 import refit_pb2

_MAPPINGS_KEPT = 2  # A sender has two snapshots, and mapping one takes milliseconds.


def share(flat: Tensor) -> refit_pb2.IpcRoute:
    _, handle, size, offset, counter, counter_offset, _, _ = flat.untyped_storage()._share_cuda_()
    return refit_pb2.IpcRoute(
        memory_handle=handle,
        size=size,
        offset=offset,
        counter_handle=counter,
        counter_offset=counter_offset,
    )


class Mappings:
    """A mapping keeps a dead sender's memory alive, so drop this along with the sender."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._open: dict[bytes, Tensor] = {}

    def get(self, route: refit_pb2.IpcRoute) -> Tensor:
        key = route.SerializeToString()
        if key not in self._open:
            if len(self._open) == _MAPPINGS_KEPT:
                self._open.clear()
            torch.cuda.init()
            # No event is needed: the sender waits for its snapshot before it offers it.
            storage = torch.UntypedStorage._new_shared_cuda(
                self._device.index, route.memory_handle, route.size, route.offset,
                route.counter_handle, route.counter_offset, b"", False,
            )  # fmt: skip
            self._open[key] = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
        return self._open[key]


class Ipc:
    def __init__(self, route: refit_pb2.IpcRoute, mappings: Mappings) -> None:
        self._route, self._mappings, self._aborted = route, mappings, False

    def buckets(self, size: int, bucket_size: int) -> Iterator[Tensor]:
        for bucket in self._mappings.get(self._route)[:size].split(bucket_size):
            if self._aborted:
                raise PacelineError("the transfer was aborted")
            yield bucket

    def abort(self) -> None:
        self._aborted = True
