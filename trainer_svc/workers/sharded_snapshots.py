"""The snapshots of a sharded model: each rank keeps a run of buckets, and none has them all."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.distributed.worker_group import WorkerGroup
from paceline.models.weights import Weights
from paceline.v1 import refit_pb2
from refit.plan import Plan
from trainer_svc.workers.learner_worker import LearnerWorker


class ShardedSnapshotStore:
    """A `Store`. Rank 0 fetches each bucket from its keeper as it sends it, while training goes on.
    That holds no collective, so a slow receiver cannot put the ranks out of step."""

    gpu = ""
    home = torch.device("cpu")

    def __init__(self, plan: Plan, own: LearnerWorker, workers: WorkerGroup) -> None:
        self._plan, self._own, self._workers = plan, own, workers

    def fill(self, slot: int, weights: Callable[[], Weights]) -> bytes:
        asked = self._workers.ask_all("fill", slot)
        with self._workers.surface_worker_errors():
            return b"".join([self._own.fill(slot), *map(self._workers.answer, asked)])

    def data(self, slot: int) -> "_Data":
        return _Data(self._plan.size, lambda size: self._pieces(slot, size))

    def delta(self, old: int, new: int) -> Tensor | None:
        asked = self._workers.ask_all("delta", old, new)
        parts = [self._own.delta(old, new), *map(self._workers.answer, asked)]
        return None if any(part is None for part in parts) else _joined(parts)

    def ipc_route(self, slot: int) -> refit_pb2.IpcRoute:
        raise NotImplementedError("no GPU holds a whole snapshot")

    def _pieces(self, slot: int, size: int) -> Iterator[Tensor]:
        coming = self._fetch(slot, 0, size)
        for start in range(0, self._plan.size, size):
            here, coming = coming, self._fetch(slot, start + size, start + 2 * size)
            yield _joined([wait() for wait in here])

    def _fetch(self, slot: int, start: int, stop: int) -> list[Callable[[], Any]]:
        def part(rank: int, low: int, high: int) -> Callable[[], Any]:
            if not rank:
                return lambda: self._own.read(slot, low, high)
            asked = self._workers.ask(rank, "read", slot, low, high)
            return lambda: self._workers.answer(asked)

        spans = (self._plan.shard(rank, self._workers.size) for rank in range(self._workers.size))
        bounds = ((max(start, span.start), min(stop, span.stop)) for span in spans)
        return [part(rank, low, high) for rank, (low, high) in enumerate(bounds) if low < high]


@dataclass(frozen=True)
class _Data:
    size: int
    pieces: Callable[[int], Iterator[Tensor]]

    def __len__(self) -> int:
        return self.size

    def split(self, size: int, /) -> Iterator[Tensor]:
        return self.pieces(size)


def _joined(parts: list[Any]) -> Tensor:
    arrays = [np.frombuffer(part, np.uint8) for part in parts]
    return torch.from_numpy(arrays[0] if len(arrays) == 1 else np.concatenate(arrays))
