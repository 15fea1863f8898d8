"""Keeps the snapshots of a sharded model, of which each rank has a span of buckets."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from paceline.distributed.worker_group import WorkerGroup
from paceline.models.weights import Weights
from refit.plan import Plan
from refit.store import LocalSnapshotStore, SnapshotStore
from trainer_svc.workers.snapshot_worker import SnapshotWorker


def snapshot_store(
    plan: Plan,
    device: torch.device,
    home: torch.device | None,
    own: SnapshotWorker,
    workers: WorkerGroup,
) -> SnapshotStore:
    if not own.learner.is_sharded:
        return LocalSnapshotStore(plan, device, home)
    workers.call_all(own, SnapshotWorker.make_snapshot_store, plan, bool(home))
    return ShardedSnapshotStore(plan, own, workers)


class ShardedSnapshotStore:
    """Is a `SnapshotStore` whose buckets rank 0 fetches as it sends them, during training.

    Fetching holds no collective, so a slow receiver cannot put the ranks out of step.
    """

    gpu = ""
    home = torch.device("cpu")

    def __init__(self, plan: Plan, own: SnapshotWorker, workers: WorkerGroup) -> None:
        self._plan, self._own, self._workers = plan, own, workers

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        return b"".join(self._workers.call_all(self._own, SnapshotWorker.fill, slot))

    def data(self, slot: int) -> "_RemoteBytes":
        return _RemoteBytes(self._plan.size, lambda size: self._pieces(slot, size))

    def delta(self, old: int, new: int) -> Tensor | None:
        parts = self._workers.call_all(self._own, SnapshotWorker.delta, old, new)
        found = [part for part in parts if part is not None]
        return _joined(found) if len(found) == len(parts) else None

    def _pieces(self, slot: int, size: int) -> Iterator[Tensor]:
        """Yields a snapshot in pieces, and has the next one fetched meanwhile."""
        own = self._plan.shard(0, self._workers.size)
        coming = self._fetch(slot, 0, size)
        for start in range(0, self._plan.size, size):
            pending, coming = coming, self._fetch(slot, start + size, start + 2 * size)
            stop = min(start + size, own.stop)
            local = [self._own.read(slot, start, stop)] if start < stop else []
            yield _joined([*local, *map(self._workers.result, pending)])

    def _fetch(self, slot: int, start: int, stop: int) -> list[Future[np.ndarray]]:
        """Asks the other ranks for their parts of a range of bytes."""
        pending = []
        for rank in range(1, self._workers.size):
            span = self._plan.shard(rank, self._workers.size)
            low, high = max(start, span.start), min(stop, span.stop)
            if low < high:
                pending.append(self._workers.call(rank, SnapshotWorker.read, slot, low, high))
        return pending


@dataclass(frozen=True)
class _RemoteBytes:
    size: int
    pieces: Callable[[int], Iterator[Tensor]]

    def __len__(self) -> int:
        return self.size

    def split(self, size: int, /) -> Iterator[Tensor]:
        return self.pieces(size)


def _joined(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))
