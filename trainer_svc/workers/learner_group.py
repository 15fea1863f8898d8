"""The learner as the loop sees it: one object, however many ranks stand behind it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from paceline.config import Config
from paceline.distributed.rank_info import rank_from_environment
from paceline.distributed.worker_group import WorkerGroup
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights
from paceline.net.address import is_loopback, split_address
from paceline.types import Floats
from refit.plan import Plan
from refit.store import LocalSnapshotStore, SnapshotStore
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.base import ForwardOutput, Learner
from trainer_svc.learners.registry import choose_learner
from trainer_svc.workers.learner_worker import LearnerWorker, Written
from trainer_svc.workers.sharded_snapshots import ShardedSnapshotStore

MICRO_BATCHES_PER_STAGE = 4
"""A pipeline fills and empties once a call, so it gets this many packs for each later stage."""


class LearnerGroup:
    """Lives on rank 0's learner thread. Its methods are a Learner's, for the whole trainer."""

    def __init__(self, own: LearnerWorker, workers: WorkerGroup, stages: int = 1) -> None:
        self._own, self.workers = own, workers
        self._dp_ranks: list[int] = self._everywhere("dp_rank")
        self.num_microbatches = len(set(self._dp_ranks)) * (
            1 + MICRO_BATCHES_PER_STAGE * (stages - 1)
        )
        """How many packs keep every rank busy."""

    @classmethod
    def alone(cls, learner: Learner) -> Self:
        return cls(LearnerWorker(learner), WorkerGroup())

    @classmethod
    def start(
        cls, config: Config, spec: ModelSpec, device: torch.device, workers: WorkerGroup
    ) -> Self:
        with workers.surface_worker_errors():
            own = LearnerWorker.build(config, spec, device)
        return cls(own, workers, config.trainer.pipeline_parallel)

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> list[ForwardOutput]:
        return [
            ForwardOutput(*map(_floats, found))
            for found in self._scatter("accumulate", micro_batches)
        ]

    def logprobs(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        return [_floats(found) for found in self._scatter("logprobs", micro_batches)]

    def step(self, loss_denominator: int, lr: float | None = None) -> float:
        return self._everywhere("step", loss_denominator, lr)[0]

    def weights(self) -> Weights:
        """Must be read to its end."""
        if self._own.learner.is_sharded:
            self.workers.tell("join_weights_gather")
        with self.workers.surface_worker_errors():
            yield from self._own.learner.weights()

    def store(self, plan: Plan, device: torch.device, home: torch.device | None) -> SnapshotStore:
        """For the sender's snapshots."""
        if not self._own.learner.is_sharded:
            return LocalSnapshotStore(plan, device, home)
        self._everywhere("make_shard", plan.to_proto().SerializeToString(), bool(home))
        return ShardedSnapshotStore(plan, self._own, self.workers)

    def capture(self) -> Callable[[Path], list[Written]]:
        """Each rank copies its share of the state. Any thread may then have them written."""
        self._everywhere("capture")
        return lambda folder: self._everywhere("write", str(folder))

    def restore(self, folder: Path) -> None:
        self._everywhere("restore", str(folder))

    def offload(self) -> None:
        """Frees the GPUs. Each rank takes its tensors back when it next needs them."""
        self._everywhere("offload")

    def _everywhere(self, call: str, *arguments: Any) -> list[Any]:
        asked = self.workers.ask_all(call, *arguments)
        with self.workers.surface_worker_errors():
            return [getattr(self._own, call)(*arguments), *map(self.workers.answer, asked)]

    def _scatter(self, call: str, micro_batches: Sequence[MicroBatch]) -> list[Any]:
        dp_size = len(set(self._dp_ranks))
        padded = [
            *micro_batches,
            *(MicroBatch.blank() for _ in range(-len(micro_batches) % dp_size)),
        ]
        shards = [padded[dp_rank::dp_size] for dp_rank in range(dp_size)]
        wired = {
            dp_rank: [micro_batch.to_wire() for micro_batch in shards[dp_rank]]
            for dp_rank in set(self._dp_ranks[1:])
        }
        asked = [
            self.workers.ask(r, call, wired[dp_rank])
            for r, dp_rank in enumerate(self._dp_ranks)
            if r
        ]
        with self.workers.surface_worker_errors():
            answers = [getattr(self._own, call)(shards[0]), *map(self.workers.answer, asked)]
        found = {
            dp_rank: answer
            for dp_rank, answer in zip(self._dp_ranks, answers, strict=True)
            if answer
        }
        return [found[index % dp_size][index // dp_size] for index in range(len(micro_batches))]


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


def _floats(data: Any) -> Floats:
    return np.frombuffer(data, np.float32)
