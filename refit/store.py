"""Holds the bytes of the sender's two snapshots, and sends them from where they lie."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from paceline.distributed.worker import remote_concurrent
from paceline.models.memory import SNAPSHOTS_DIVISOR
from paceline.models.weights import Weights
from paceline.torch_utils.devices import gpu_uuid, side_stream, synchronize, total_memory
from paceline.torch_utils.pinned import zeroed_bytes
from refit import delta
from refit.checksum import bucket_sums
from refit.communicator import Communicators, Group
from refit.flatten import flatten
from refit.plan import Part, Plan

MAX_DELTA_FRACTION = 1 / 8


class SnapshotStore(Protocol):
    """Keeps two snapshots, in the slots 0 and 1, on the device `home`. Its methods block.

    A payload is the snapshot in `slot`, or its delta against the slot `base` if that is given.
    """

    home: torch.device
    parts: list[Part]

    @property
    def gpu(self) -> str:
        """The UUID of the GPU on which a snapshot is one whole tensor, or else an empty string."""

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        """Copies the weights into a slot, and returns its buckets' sums for the checksum."""

    def encode(self, slot: int, base: int) -> list[int] | None:
        """Keeps a delta, and returns its size for each part, or None if too much has changed."""

    def send(self, slot: int, base: int | None, part: Part, group: Group) -> None:
        """Broadcasts a part of a payload."""

    def abort(self, group: str) -> None:
        """Ends a group, and makes every `send` to it raise. This alone does not block."""

    def read(self, slot: int, base: int | None, part: Part, start: int, stop: int) -> np.ndarray:
        """Returns some bytes of a part of a payload, for the gRPC stream."""


class LocalSnapshotStore:
    """Keeps the parts of each snapshot that fall to one of the trainer's ranks."""

    def __init__(
        self,
        plan: Plan,
        device: torch.device,
        home: torch.device | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        """`home` is `device` by default, unless two snapshots would take over an eighth of it."""
        self.plan, self._device = plan, device
        self.parts = [part for part in plan.parts(ranks) if part.rank == rank]
        self._sizes = [part.size for part in self.parts]
        fits = 2 * sum(self._sizes) <= total_memory(device) // SNAPSHOTS_DIVISOR
        self.home = home or (device if fits else torch.device("cpu"))
        self.slots: dict[int, Tensor] = {}
        self._payloads: dict[tuple[int, int | None], dict[Part, Tensor]] = {}
        self._communicators = Communicators(device)

    @property
    def gpu(self) -> str:
        return gpu_uuid(self.home)

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        if slot not in self.slots:
            self.slots[slot] = zeroed_bytes(sum(self._sizes), self.home, self._device)
            views = self.slots[slot].split(self._sizes)
            self._payloads[slot, None] = dict(zip(self.parts, views, strict=True))
        for base in 0, 1:
            self._payloads.pop((slot, base), None)
        flatten(self.plan, weights(), flats := self._payloads[slot, None])
        return b"".join(bucket_sums(self.plan, flat, self._device) for flat in flats.values())

    @remote_concurrent
    def encode(self, slot: int, base: int) -> list[int] | None:
        deltas = {}
        with side_stream(self.home, "delta"):
            for part in self.parts:
                old, new = self._payloads[base, None][part], self._payloads[slot, None][part]
                limit = int(part.size * MAX_DELTA_FRACTION)
                if (data := delta.encode(old, new, self.plan.bucket_size, limit)) is None:
                    return None
                deltas[part] = data
            synchronize(self.home)
        self._payloads[slot, base] = deltas
        return [len(data) for data in deltas.values()]

    @remote_concurrent
    def send(self, slot: int, base: int | None, part: Part, group: Group) -> None:
        data = self._payloads[slot, base][part]
        self._communicators.get(group).send(part.share, part.turn, data, self.plan.bucket_size)

    @remote_concurrent
    def abort(self, group: str) -> None:
        self._communicators.abort(group)

    @remote_concurrent
    def read(self, slot: int, base: int | None, part: Part, start: int, stop: int) -> np.ndarray:
        with side_stream(self.home, "read"):
            return self._payloads[slot, base][part][start:stop].cpu().numpy()
