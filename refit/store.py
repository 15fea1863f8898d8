"""Where the bytes of the sender's two snapshots lie."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from paceline.models.weights import Weights
from paceline.torch_utils.devices import gpu_uuid, side_stream, synchronize, total_memory
from paceline.v1 import refit_pb2
from refit import delta
from refit.checksum import bucket_sums
from refit.pack import pack
from refit.plan import Plan
from refit.transports import ipc
from refit.transports.base import ByteSource

MAX_DELTA_FRACTION = 1 / 8


class SnapshotStore(Protocol):
    """Has the slots 0 and 1. Its methods block."""

    home: torch.device

    @property
    def gpu(self) -> str:
        """The GPU that holds whole snapshots, if one does."""

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        """Returns the buckets' sums."""

    def data(self, slot: int) -> ByteSource: ...

    def delta(self, old: int, new: int) -> Tensor | None:
        """None if too much has changed."""

    def ipc_route(self, slot: int) -> refit_pb2.IpcRoute: ...


class LocalSnapshotStore:
    """One rank's part of the store. By default, all of it."""

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        home: torch.device | None = None,
        span: range | None = None,
    ) -> None:
        """`home` is `device` by default, unless two snapshots would take over an eighth of it."""
        self._plan, self._device = plan, device
        self._span = range(plan.size) if span is None else span
        fits = 2 * len(self._span) <= total_memory(device) // 8
        self.home = home or (device if fits else torch.device("cpu"))
        self._slots: dict[int, Tensor] = {}
        self._routes: dict[int, refit_pb2.IpcRoute] = {}

    @property
    def gpu(self) -> str:
        return gpu_uuid(self.home) if len(self._span) == self._plan.size else ""

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        is_away = self.home != self._device
        if slot not in self._slots:
            self._slots[slot] = torch.zeros(
                len(self._span), dtype=torch.uint8, device=self.home, pin_memory=is_away
            )
        pack(self._plan, weights(), self._slots[slot], self._span.start)
        if is_away:
            synchronize(self._device)
        return bucket_sums(self._plan, self._slots[slot])

    def data(self, slot: int) -> ByteSource:
        return self._slots[slot]

    def read(self, slot: int, start: int, stop: int) -> Tensor:
        """Onto the host. The bounds count from the start of the plan."""
        with side_stream(self.home, "read"):
            return self._slots[slot][start - self._span.start : stop - self._span.start].cpu()

    def delta(self, old: int, new: int) -> Tensor | None:
        if not self._span:
            return self._slots[new]
        with side_stream(self.home, "delta"):
            limit = int(len(self._span) * MAX_DELTA_FRACTION)
            data = delta.encode(self._slots[old], self._slots[new], self._plan.bucket_size, limit)
            synchronize(self.home)
        return data

    def ipc_route(self, slot: int) -> refit_pb2.IpcRoute:
        if slot not in self._routes:
            self._routes[slot] = ipc.share(self._slots[slot])
        return self._routes[slot]
