"""Divides this machine's cores and GPU memory among the processes that are placed on it."""

import os

from paceline.checks.gpus import Gpu
from paceline.config import Config
from paceline.launch.placement import Process
from paceline.models.dims import ModelDims
from paceline.models.hub import check_model
from paceline.models.memory import estimate, fit_to_gpu
from paceline.models.validate import longest


def fit_to_gpus(config: Config, processes: list[Process], gpus: list[Gpu]) -> Config:
    """Decides what the config leaves to memory: the learner's sizes, and whether to time-share."""
    gpu_bytes = min((gpu.memory for gpu in gpus), default=0)
    if processes[0].role != "trainer" or not gpu_bytes:
        return config
    model, rollout = check_model(config.model), config.rollout
    sizes = ModelDims.of(model), longest(config, model)
    used = max(gpus[index].used for index in processes[0].gpus)
    colocated = sum(0 in replica.gpus for replica in processes[1:])  # The trainer has GPU 0.
    fitted = fit_to_gpu(config, *sizes, gpu_bytes, 0 if rollout.time_shared else colocated, used)
    may_take_turns = colocated and rollout.colocate == "auto"
    # Other programs are no reason to take turns, as an engine then fills most of its GPU.
    if not may_take_turns or estimate(fitted, *sizes).fits(colocated, gpu_bytes):
        return fitted
    turns = rollout.model_copy(update={"colocate": "turns"})
    return fit_to_gpu(config.model_copy(update={"rollout": turns}), *sizes, gpu_bytes, 0, used)


def shares_gpu(replica: Process, processes: list[Process], time_shared: bool) -> bool:
    """Returns whether another process uses one of the replica's GPUs while it does."""
    active = (other for other in processes if other.role == "replica" or not time_shared)
    return any(replica.overlaps(other) for other in active if other is not replica)


def environment(config: Config, gpus: list[str]) -> dict[str, str]:
    """Returns the variables that give one process its threads and its GPUs."""
    cores = len(os.sched_getaffinity(0))
    processes = config.trainer.ranks + config.rollout.replicas * config.rollout.ranks
    threads = {"OMP_NUM_THREADS": str(cores // processes)}
    if cores < 2 * processes:
        # One side often waits for the other, which can then use its core if no thread spins on it.
        threads = {"OMP_NUM_THREADS": str(min(2, cores)), "OMP_WAIT_POLICY": "PASSIVE"}
    env = {name: value for name, value in threads.items() if name not in os.environ}
    return env | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
