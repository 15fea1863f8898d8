"""Does one rank's part of the trainer's work, on rank 0 too."""

import re
from collections import deque
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import storage
from paceline.config import Config
from paceline.distributed.socket_channel import make_sendable
from paceline.distributed.worker import remote, remote_concurrent
from paceline.models.hub import model_folder
from paceline.models.saving import host_copy
from paceline.models.spec import ModelSpec
from paceline.plugins import kept_code
from paceline.torch_utils.devices import default_device, expandable_segments
from paceline.torch_utils.offload import Offloader
from paceline.types import Floats
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.base import ForwardOutput, Learner
from trainer_svc.learners.registry import make_learner
from trainer_svc.learners.state_files import STEM, StateFiles, Written, key_of, write_files
from trainer_svc.workers.snapshot_worker import SnapshotWorker
from trainer_svc.workers.splitter import Splitter

make_sendable(MicroBatch, MicroBatch.to_wire, MicroBatch.from_wire)
make_sendable(ForwardOutput)


class LearnerWorker(SnapshotWorker):
    """Holds one rank's learner, with its share of refit's snapshots and of each checkpoint."""

    def __init__(
        self, learner: Learner, rank: int = 0, ranks: int = 1, is_independent: bool = True
    ) -> None:
        """A rank is independent if its forward and backward passes involve no other."""
        self._learner, self._rank, self._ranks = learner, rank, ranks
        self._offloader = Offloader(lambda: learner.tensors())
        self._splitter = Splitter(learner) if is_independent else None
        self._captured: dict[str, Tensor] = {}

    @classmethod
    def build(cls, config: Config, spec: ModelSpec, device: torch.device) -> Self:
        torch.manual_seed(config.run.seed)
        learner, ranks = make_learner(config, spec, device), config.trainer.ranks
        is_independent = not learner.is_sharded and config.trainer.context_parallel == 1
        return cls(learner, dist.get_rank() if ranks > 1 else 0, ranks, is_independent)

    @property
    def learner(self) -> Learner:
        """The learner, with its tensors back on their device if they were offloaded."""
        self._offloader.restore()
        return self._learner

    @remote
    def dp_rank(self) -> int:
        return self._learner.dp_rank

    @remote
    def accumulate(self, micro_batches: list[MicroBatch]) -> list[ForwardOutput]:
        learner = self.learner  # Offloaded weights come back first, into ordinary memory.
        with expandable_segments():  # Or torch's cache would crowd out a replica on this GPU.
            return (self._splitter or learner).accumulate(micro_batches)

    @remote
    def logprobs(self, micro_batches: list[MicroBatch]) -> list[Floats]:
        learner = self.learner
        with expandable_segments():
            return (self._splitter or learner).logprobs(micro_batches)

    @remote
    def step(self, loss_denominator: int, lr: float | None) -> float:
        if self._splitter:
            self._splitter.accumulated.clear()
        return self.learner.step(loss_denominator, lr)

    @remote
    def join_weights_gather(self) -> None:
        deque(self.learner.weights(), 0)

    @remote
    def offload(self) -> None:
        self._offloader.offload()

    @remote
    def capture(self) -> None:
        """Copies this rank's share of the state to host memory. It holds no collective."""
        blocks = (block for block in self.learner.state() if block.values.numel())
        self._captured = host_copy((key_of(block), block.values) for block in blocks)
        if not self._rank:
            self._captured["rng"] = torch.get_rng_state()

    @remote_concurrent
    def write(self, folder: str) -> Written:
        tensors, self._captured = self._captured, {}
        stem = STEM if self._ranks == 1 else f"{STEM}-rank{self._rank}"
        return write_files(Path(folder), stem, tensors.items())

    @remote
    def damage(self, folder: str, crcs: dict[str, int]) -> str:
        """Verifies this rank's share of the files: in an unchanged layout, those that it wrote."""
        names = sorted(crcs, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
        own = names[
            len(names) * self._rank // self._ranks : len(names) * (self._rank + 1) // self._ranks
        ]
        return storage.damage(Path(folder), {name: crcs[name] for name in own})

    @remote
    def restore(self, folder: str) -> None:
        files = StateFiles(Path(folder))
        self.learner.load_state(files.fill)
        torch.set_rng_state(files.read("rng"))


def build_learner_worker(settings: str) -> LearnerWorker:
    """Builds the worker of a rank other than 0."""
    config, device = Config.model_validate_json(settings), default_device()
    kept_code.KEPT.inherit(kept_code.load(config.run.dir))
    spec = ModelSpec.load(model_folder(config.model), config, device)
    return LearnerWorker.build(config, spec, device)
