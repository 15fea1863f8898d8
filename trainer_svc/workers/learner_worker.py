"""What each rank of the trainer does, rank 0 too."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from paceline import storage
from paceline.config import Config
from paceline.distributed.worker import Calls
from paceline.models.hub import model_folder
from paceline.models.saving import host_copy, save_tensors, tensor_reader
from paceline.models.spec import ModelSpec
from paceline.plugins import kept_code
from paceline.torch_utils.devices import default_device, expandable_segments
from paceline.torch_utils.offload import Offloader
from paceline.types import Floats
from paceline.v1 import refit_pb2
from refit.plan import Plan
from refit.store import LocalSnapshotStore
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.base import Learner
from trainer_svc.learners.registry import make_learner

Written = tuple[dict[str, str], dict[str, int]]
"""The file of each tensor, and the CRC of each file."""


class LearnerWorker:
    def __init__(self, learner: Learner, rank: int = 0, ranks: int = 1) -> None:
        self._learner, self._rank, self._ranks = learner, rank, ranks
        self._offloader = Offloader(lambda: learner.tensors())
        self._captured: dict[str, Tensor] = {}

    @classmethod
    def build(cls, config: Config, spec: ModelSpec, device: torch.device) -> Self:
        torch.manual_seed(config.run.seed)
        ranks = config.trainer.ranks
        return cls(make_learner(config, spec, device), dist.get_rank() if ranks > 1 else 0, ranks)

    @property
    def learner(self) -> Learner:
        """The one way to it, so it is never used while it is offloaded."""
        self._offloader.restore()
        return self._learner

    def dp_rank(self) -> int:
        return self._learner.dp_rank

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> list[tuple[Floats, Floats]]:
        learner = self.learner  # Offloaded weights come back first, into ordinary memory.
        with expandable_segments():  # Or torch's cache would crowd out a replica on this GPU.
            return [(found.logprobs, found.losses) for found in learner.accumulate(micro_batches)]

    def logprobs(self, micro_batches: Sequence[MicroBatch]) -> list[bytes]:
        learner = self.learner
        with expandable_segments():
            return [found.tobytes() for found in learner.logprobs(micro_batches)]

    def step(self, loss_denominator: int, lr: float | None) -> float:
        return self.learner.step(loss_denominator, lr)

    def join_weights_gather(self) -> None:
        deque(self.learner.weights(), 0)

    def offload(self) -> None:
        self._offloader.offload()

    def make_shard(self, message: bytes, on_host: bool) -> None:
        plan = Plan.from_proto(refit_pb2.Plan.FromString(bytes(message)))
        home, span = torch.device("cpu") if on_host else None, plan.shard(self._rank, self._ranks)
        self.shard = LocalSnapshotStore(plan, default_device(), home, span)

    def fill(self, slot: int) -> bytes:
        return self.shard.fill(slot, self.learner.weights)

    def read(self, slot: int, start: int, stop: int) -> Any:
        return self.shard.read(slot, start, stop).numpy()

    def delta(self, old: int, new: int) -> Any:
        data = self.shard.delta(old, new)
        return None if data is None else data.cpu().numpy()

    def capture(self) -> None:
        """Every tensor passes every rank, and goes to the one that has least so far."""
        loads = [0] * self._ranks
        self._captured = {} if self._rank else {"rng": torch.get_rng_state()}
        for name, tensor in self.learner.state():
            owner = loads.index(min(loads))
            loads[owner] += tensor.nbytes
            if owner == self._rank:
                self._captured |= host_copy([(name, tensor)])

    def write(self, folder: str) -> Written:
        tensors, self._captured = self._captured, {}
        stem = "state" if self._ranks == 1 else f"state-rank{self._rank}"
        with storage.writing(Path(folder)):
            file_of = save_tensors(Path(folder), tensors.items(), stem)
            paths = [Path(folder, name) for name in set(file_of.values())]
            for path in paths:
                storage.sync(path)
            return file_of, {path.name: storage.crc(path) for path in paths}

    def restore(self, folder: str) -> None:
        read = tensor_reader(Path(folder), "state")
        self.learner.load_state(read)
        torch.set_rng_state(read("rng"))


def learner_calls(settings: str) -> Calls:
    """Builds a rank other than 0."""
    config, device = Config.model_validate_json(settings), default_device()
    kept_code.KEPT.inherit(kept_code.load(config.run.dir))
    spec = ModelSpec.load(model_folder(config.model.name), config, device)
    rank = LearnerWorker.build(config, spec, device)
    plain = (
        rank.dp_rank,
        rank.step,
        rank.join_weights_gather,
        rank.offload,
        rank.make_shard,
        rank.fill,
    )
    return Calls(
        in_order={
            "accumulate": lambda micro_batches: rank.accumulate(
                [*map(MicroBatch.from_wire, micro_batches)]
            ),
            "logprobs": lambda micro_batches: rank.logprobs(
                [*map(MicroBatch.from_wire, micro_batches)]
            ),
            **{call.__name__: call for call in (*plain, rank.capture, rank.restore)},
        },
        aside={"read": rank.read, "delta": rank.delta, "write": rank.write},
    )
