"""Holds the bytes of the sender's two snapshots."""

from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from paceline.models.weights import Weights
from paceline.torch_utils.devices import gpu_uuid, side_stream, synchronize, total_memory
from refit import delta
from refit.checksum import bucket_sums
from refit.flatten import flatten
from refit.plan import Plan

MAX_DELTA_FRACTION = 1 / 8


class ByteSource(Protocol):
    """Yields a span of bytes, as a flat tensor does. Each piece may have to be waited for."""

    def __len__(self) -> int: ...

    def split(self, size: int, /) -> Iterable[Tensor]: ...


class SnapshotStore(Protocol):
    """Keeps two snapshots, in the slots 0 and 1, on the device `home`. Its methods block."""

    home: torch.device

    @property
    def gpu(self) -> str:
        """The UUID of the GPU on which `data` is one whole tensor, or else an empty string."""

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        """Copies the weights into a slot, and returns its buckets' sums for the checksum."""

    def data(self, slot: int) -> ByteSource: ...

    def delta(self, old: int, new: int) -> Tensor | None:
        """Returns the delta between two slots, or None if too much has changed."""


class LocalSnapshotStore:
    """Keeps the bytes `span` of each snapshot in this process, and by default all of them."""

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

    @property
    def gpu(self) -> str:
        return gpu_uuid(self.home) if len(self._span) == self._plan.size else ""

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        is_offloaded = self.home != self._device
        if slot not in self._slots:
            self._slots[slot] = torch.zeros(
                len(self._span), dtype=torch.uint8, device=self.home, pin_memory=is_offloaded
            )
        flatten(self._plan, weights(), self._slots[slot], self._span.start)
        if is_offloaded:
            synchronize(self._device)
        return bucket_sums(self._plan, self._slots[slot])

    def data(self, slot: int) -> ByteSource:
        return self._slots[slot]

    def read(self, slot: int, start: int, stop: int) -> Tensor:
        """Copies bytes to the host. The bounds count from the start of the plan."""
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
