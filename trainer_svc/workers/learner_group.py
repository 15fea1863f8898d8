"""Gives the loop one learner, however many ranks stand behind it."""

from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeVar

import torch

from paceline.config import Config
from paceline.distributed.rank_info import rank_from_environment
from paceline.distributed.worker_group import WorkerGroup
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights
from paceline.net.address import is_loopback, split_address
from paceline.types import Floats
from refit.plan import Plan
from refit.store import SnapshotStore
from trainer_svc.batching.balancer import pair_cost
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.base import ForwardOutput
from trainer_svc.learners.registry import choose_learner
from trainer_svc.learners.state_files import Written
from trainer_svc.workers.learner_worker import LearnerWorker
from trainer_svc.workers.sharded_snapshots import snapshot_store

T = TypeVar("T")
Captured = Callable[[Path], list[Written]]  # It has each rank write its share into a folder.

MICRO_BATCHES_PER_STAGE = 4
"""A pipeline fills and empties once a call, so each later stage adds this many micro-batches."""


class LearnerGroup:
    """Makes a `Learner`'s calls on every rank. It lives on rank 0's learner thread."""

    def __init__(
        self, own: LearnerWorker, workers: WorkerGroup, stages: int = 1, pair_cost: float = 0
    ) -> None:
        self._own, self.workers = own, workers
        self._dp_ranks = workers.call_all(own, LearnerWorker.dp_rank)
        self._dp_size = len(set(self._dp_ranks))
        self.num_microbatches = self._dp_size * (1 + MICRO_BATCHES_PER_STAGE * (stages - 1))
        """This many micro-batches in a call keep every rank busy."""
        self.pair_cost = pair_cost

    @classmethod
    def start(
        cls, config: Config, spec: ModelSpec, device: torch.device, workers: WorkerGroup
    ) -> Self:
        with workers.surface_worker_errors():
            own = LearnerWorker.build(config, spec, device)
        return cls(own, workers, config.trainer.pipeline_parallel, pair_cost(spec.dims))

    def accumulate(self, micro_batches: list[MicroBatch]) -> list[ForwardOutput]:
        return self._scatter(LearnerWorker.accumulate, micro_batches)

    def logprobs(self, micro_batches: list[MicroBatch]) -> list[Floats]:
        return self._scatter(LearnerWorker.logprobs, micro_batches)

    def step(self, loss_denominator: int, lr: float | None = None) -> float:
        return self.workers.call_all(self._own, LearnerWorker.step, loss_denominator, lr)[0]

    def weights(self) -> Weights:
        """Yields the whole weights. Read them to the end, as the other ranks gather them too."""
        if self._own.learner.is_sharded:
            self.workers.broadcast(LearnerWorker.join_weights_gather)
        with self.workers.surface_worker_errors():
            yield from self._own.learner.weights()

    def store(self, plan: Plan, device: torch.device, home: torch.device | None) -> SnapshotStore:
        """Returns the store for refit's snapshots, which is sharded if the model is."""
        return snapshot_store(plan, device, home, self._own, self.workers)

    def capture(self) -> Captured:
        """Copies the state to host memory. Any thread may call the result to have it written."""
        self.workers.call_all(self._own, LearnerWorker.capture)
        return lambda folder: self.workers.call_all(self._own, LearnerWorker.write, str(folder))

    def damage(self, folder: Path, crcs: dict[str, int]) -> str:
        """Does what `storage.damage` does, with each rank reading a share of the files."""
        return max(self.workers.call_all(self._own, LearnerWorker.damage, str(folder), crcs))

    def restore(self, folder: Path) -> None:
        self.workers.call_all(self._own, LearnerWorker.restore, str(folder))

    @property
    def frozen_buffer(self) -> torch.Tensor | None:
        return self._own.learner.frozen_buffer

    def offload(self) -> None:
        """Frees the GPUs. Each rank takes its tensors back when it next needs them."""
        self.workers.call_all(self._own, LearnerWorker.offload)

    def _scatter(
        self,
        method: Callable[[LearnerWorker, list[MicroBatch]], list[T]],
        micro_batches: list[MicroBatch],
    ) -> list[T]:
        """Splits micro-batches over the data-parallel ranks, and returns their results in order."""
        dp_size = self._dp_size
        padding = [MicroBatch.blank() for _ in range(-len(micro_batches) % dp_size)]
        shards = [[*micro_batches, *padding][dp_rank::dp_size] for dp_rank in self._dp_ranks]
        pending = [self.workers.call(rank, method, shards[rank]) for rank in range(1, len(shards))]
        with self.workers.surface_worker_errors():
            results = [method(self._own, shards[0]), *map(self.workers.result, pending)]
        # Only the last stage of a pipeline has results.
        by_dp_rank = {dp: found for dp, found in zip(self._dp_ranks, results, strict=True) if found}
        return [by_dp_rank[n % dp_size][n // dp_size] for n in range(len(micro_batches))]


def start_workers(config: Config, spec: ModelSpec, device: torch.device) -> WorkerGroup:
    choose_learner(config, spec, device)  # It may refuse, and no rank need start for that.
    workers = WorkerGroup()
    workers.start(
        config.trainer.ranks,
        {"role": "learner", "settings": config.model_dump_json()},
        on_loopback=is_loopback(split_address(config.trainer.listen)[0]),
        given=rank_from_environment(config.trainer.ranks),
    )
    return workers
