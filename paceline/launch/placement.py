"""Which cores and GPUs each of the launcher's services gets."""

import os
from dataclasses import dataclass

from paceline.checks import machine
from paceline.config import Config
from paceline.models.dims import ModelDims
from paceline.models.hub import check_model
from paceline.models.memory import estimate
from paceline.models.validate import longest


@dataclass(frozen=True)
class Placement:
    trainer: list[str]
    """Its GPUs."""
    replicas: list[list[str]]
    time_shared: bool

    @classmethod
    def of(cls, config: Config, gpus: dict[str, int], trains: bool = True) -> "Placement":
        """`gpus` has the bytes of each. Where ranks outnumber GPUs, they share them."""
        rollout, names = config.rollout, list(gpus)
        trainer = names[: config.trainer.ranks] if trains else []
        rest = names[len(trainer) :]
        pool = rest if rollout.colocate == "auto" and len(rest) >= rollout.ranks else names
        each = min(rollout.ranks, len(pool))
        replicas = [
            [pool[(index * each + rank) % len(pool)] for rank in range(each)]
            for index in range(rollout.replicas)
        ]
        time_shared = rollout.time_shared
        if trainer and pool is names and rollout.colocate == "auto" and all(gpus.values()):
            model = check_model(config.model.name)
            memory = estimate(config, ModelDims.of(model), longest(config, model))
            guests = sum(trainer[0] in own for own in replicas)
            time_shared = memory.trainer + guests * memory.replica > min(gpus.values())
        return cls(trainer, replicas, time_shared and trains)

    def shares_gpu(self, index: int) -> bool:
        """Whether anything else uses one of this replica's GPUs while it does."""
        others = [*self.replicas[:index], *self.replicas[index + 1 :]]
        others += [] if self.time_shared else [self.trainer]
        return any(gpu in other for gpu in self.replicas[index] for other in others)


def environment(config: Config, gpus: list[str]) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0))
    processes = config.trainer.ranks + config.rollout.replicas * config.rollout.ranks
    threads = {"OMP_NUM_THREADS": str(cores // processes)}
    if cores < 2 * processes:
        # One side often waits for the other, which can then use its core if no thread spins on it.
        threads = {"OMP_NUM_THREADS": str(min(2, cores)), "OMP_WAIT_POLICY": "PASSIVE"}
    env = {name: value for name, value in threads.items() if name not in os.environ}
    return env | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})


def gpu_sizes() -> dict[str, int]:
    """By the names that CUDA_VISIBLE_DEVICES takes. Each gets the least size known, or 0."""
    found = machine.visible_gpus()
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(str(gpu.index) for gpu in found))
    least = min((gpu.memory for gpu in found), default=0)
    return {name: least for name in names.split(",") if name and name != "-1"}
