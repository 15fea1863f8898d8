"""Keeps one rank's share of refit's snapshots."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from paceline.distributed.socket_channel import make_sendable
from paceline.distributed.worker import remote, remote_concurrent
from paceline.torch_utils.devices import default_device
from paceline.v1 import refit_pb2
from refit.plan import Plan
from refit.store import LocalSnapshotStore
from trainer_svc.learners.base import Learner

make_sendable(
    Plan,
    lambda plan: {"proto": plan.to_proto().SerializeToString()},
    lambda fields: Plan.from_proto(refit_pb2.Plan.FromString(bytes(fields["proto"]))),
)


class SnapshotWorker(ABC):
    """Holds the calls of a `LearnerWorker` that serve refit."""

    _rank: int
    _ranks: int

    @property
    @abstractmethod
    def learner(self) -> Learner: ...

    @remote
    def make_snapshot_store(self, plan: Plan, on_host: bool) -> None:
        home = torch.device("cpu") if on_host else None
        span = plan.shard(self._rank, self._ranks)
        self._snapshots = LocalSnapshotStore(plan, default_device(), home, span)

    @remote
    def fill(self, slot: int) -> bytes:
        return self._snapshots.fill(slot, self.learner.weights)

    @remote_concurrent
    def read(self, slot: int, start: int, stop: int) -> np.ndarray:
        return self._snapshots.read(slot, start, stop).numpy()

    @remote_concurrent
    def delta(self, old: int, new: int) -> np.ndarray | None:
        data = self._snapshots.delta(old, new)
        return None if data is None else data.cpu().numpy()
