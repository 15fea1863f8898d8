"""Holds one rank's share of a version on a replica, from its arrival until it is loaded."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.distributed.worker import remote, remote_concurrent
from paceline.models.weights import Weights
from paceline.torch_utils.devices import side_stream, synchronize
from paceline.torch_utils.pinned import zeroed_bytes
from refit import delta
from refit.checksum import bucket_sums
from refit.communicator import Communicator, Communicators, Group
from refit.flatten import unflatten, views
from refit.plan import Plan
from refit.transports.base import Transfer

Update = Callable[[Weights], None]
"""Loads all of the weights into one rank's engine."""


class Stage:
    """Takes a payload by `begin`, `write` and `finish`, or all at once by `fill` or `receive`."""

    def __init__(self, device: torch.device, update: Update | None = None) -> None:
        """`update` is for a rank other than 0, whose `load` rank 0 calls."""
        self._device, self._update = device, update
        self._communicators = Communicators(device)
        self.free()

    @remote_concurrent
    def allocate(self, plan: Plan, on_host: bool) -> None:
        self.free()
        home = torch.device("cpu") if on_host else self._device
        self._plan, self.flat = plan, zeroed_bytes(plan.share_size, home, self._device)
        self.views = views(plan, self.flat) if plan.shares == 1 else []
        synchronize(self._device)  # Another stream writes to it next.

    def free(self) -> None:
        self.flat = self._payload = torch.empty(0)
        self.views = []

    @remote_concurrent
    def begin(self, size: int, is_delta: bool) -> None:
        with side_stream(self._device, "receive"):
            self._payload, self._filled = self.flat.new_empty(size) if is_delta else self.flat, 0

    @remote_concurrent
    def write(self, data: Tensor | np.ndarray) -> None:
        """Appends to the payload. torch skips the copy if `data` has arrived in its place."""
        with side_stream(self._device, "receive"):
            self._payload[self._filled : self._filled + len(data)] = torch.as_tensor(data)
        self._filled += len(data)

    @remote_concurrent
    def finish(self) -> bytes:
        """Returns the sums of the share's buckets, for the checksum."""
        payload, self._payload = self._payload, self.flat
        with side_stream(self._device, "receive"):
            if payload is not self.flat:
                delta.apply(self.flat, payload, self._plan.bucket_size)
            return bucket_sums(self._plan, self.flat, self._device)

    def fill(self, transfer: Transfer, share: int, parts: list[int], is_delta: bool) -> bytes:
        self.begin(sum(parts), is_delta)
        wanted = share, parts, self._plan.bucket_size
        with side_stream(self._device, "receive"), contextlib.ExitStack() as on_error:
            # On a GPU a copy costs next to nothing, and a second stage after an error too much.
            if (
                isinstance(transfer, Communicator)
                and transfer.group.backend == "gloo"
                and self.flat.is_cpu
            ):
                on_error.callback(self.allocate, self._plan, True)
                buckets = transfer.buckets(*wanted, self._payload)
            else:
                buckets = transfer.buckets(*wanted)
            # A broadcast starts after this stream's work, so a bucket is copied before its reuse.
            for bucket in buckets:
                self.write(bucket)
            on_error.pop_all()
        return self.finish()

    @remote_concurrent
    def receive(self, group: Group, share: int, parts: list[int], is_delta: bool) -> bytes:
        return self.fill(self._communicators.get(group), share, parts, is_delta)

    @remote_concurrent
    def abort(self, group: str) -> None:
        self._communicators.abort(group)

    @remote
    def wait_for_engine(self) -> None:
        """Returns once this rank's engine has finished every call so far, on its device too."""
        synchronize(self._device)

    @remote
    def load(self, update: Update | None = None) -> None:
        """Gathers the version bucket by bucket, as every other rank does, and loads it."""
        update, buckets = update or self._update, self._gather()
        assert update
        try:
            update(unflatten(self._plan, buckets, self._device))
        finally:
            deque(buckets, 0)  # The other ranks wait in these collectives.

    def _gather(self) -> Iterator[Tensor]:
        plan = self._plan
        buffer = torch.empty(plan.bucket_size, dtype=torch.uint8, device=self._device)
        for piece in self.flat.split(plan.bucket_size // plan.shares):
            bucket = buffer[: len(piece) * plan.shares]
            dist.all_gather_into_tensor(bucket, piece.to(self._device, non_blocking=True))
            yield bucket
