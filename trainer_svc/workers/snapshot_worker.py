"""Keeps one rank's parts of refit's snapshots."""

from abc import ABC, abstractmethod

import torch

from paceline.distributed.worker import attach, remote
from paceline.torch_utils.devices import default_device
from refit.plan import Plan
from refit.store import LocalSnapshotStore
from trainer_svc.learners.base import Learner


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
        self.snapshots = LocalSnapshotStore(plan, default_device(), home, self._rank, self._ranks)
        attach(self.snapshots)

    @remote
    def fill(self, slot: int) -> bytes:
        return self.snapshots.fill(slot, self.learner.weights)
