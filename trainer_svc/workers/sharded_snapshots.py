"""Spreads refit's snapshots over the trainer's ranks, each of which sends its own parts."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from paceline.distributed.worker_group import WorkerGroup
from paceline.models.weights import Weights
from refit.communicator import Group
from refit.plan import Part, Plan
from refit.store import LocalSnapshotStore, SnapshotStore
from trainer_svc.workers.snapshot_worker import SnapshotWorker

T = TypeVar("T")


def snapshot_store(
    plan: Plan,
    device: torch.device,
    home: torch.device | None,
    own: SnapshotWorker,
    workers: WorkerGroup,
) -> SnapshotStore:
    if workers.size == 1:
        return LocalSnapshotStore(plan, device, home)
    workers.call_all(own, SnapshotWorker.make_snapshot_store, plan, bool(home))
    return ShardedSnapshotStore(plan, own, workers)


class ShardedSnapshotStore:
    """Is a `SnapshotStore` that passes each call to the ranks that keep the bytes.

    Only `fill` holds collectives of the trainer's, so a slow receiver cannot put it out of step.
    """

    gpu = ""

    def __init__(self, plan: Plan, own: SnapshotWorker, workers: WorkerGroup) -> None:
        self._own, self._workers = own, workers
        self.home, self.parts = own.snapshots.home, plan.parts(workers.size)

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        return b"".join(self._workers.call_all(self._own, SnapshotWorker.fill, slot))

    def encode(self, slot: int, base: int) -> list[int] | None:
        found = self._workers.call_all(self._own.snapshots, LocalSnapshotStore.encode, slot, base)
        return None if None in found else [size for sizes in found for size in sizes or ()]

    def send(self, slot: int, base: int | None, part: Part, group: Group) -> None:
        self._on(part.rank, LocalSnapshotStore.send, slot, base, part, group)

    def abort(self, group: str) -> None:
        self._own.snapshots.abort(group)
        self._workers.notify(LocalSnapshotStore.abort, group)

    def read(self, slot: int, base: int | None, part: Part, start: int, stop: int) -> np.ndarray:
        return self._on(part.rank, LocalSnapshotStore.read, slot, base, part, start, stop)

    def _on(self, rank: int, method: Callable[..., T], *arguments: Any) -> T:
        if not rank:
            return method(self._own.snapshots, *arguments)
        return self._workers.result(self._workers.call(rank, method, *arguments))
