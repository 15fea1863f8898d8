"""Simulated: what a refit costs a run of a 7B, a 30B and a 235B model.

Each rank's bytes come from the real plan, which `benchmarks.refit_ranks` checks against real ranks.
The rates of links are assumed, and those of the GPUs scaled from the headline workload's.
"""

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np

from benchmarks import scale
from paceline.config.schema import GrpoConfig
from paceline.simulation.inputs import ReplicaRates, SimulationInputs, TrainerRates, Work
from paceline.simulation.run import simulate
from refit.plan import Plan

GPU_BYTES, MEMORY_RATE, HEADLINE_PARAMETERS = 80 << 30, 2.5e12, 1.54e9
PROMPTS, MEAN_LENGTH, MAX_LENGTH = 128, 1024, 4096
STREAM_RATE = 3.09e9 / scale.STREAM


class Layout(NamedTuple):
    parameters: float
    active: float
    trainer_ranks: int
    replicas: int
    replica_ranks: int


MODELS = {
    "7B": Layout(7.6e9, 7.6e9, 8, 8, 1),
    "30B-A3B": Layout(30.5e9, 3.3e9, 16, 4, 4),
    "235B-A22B": Layout(235e9, 22e9, 128, 4, 16),
}


def costs(layout, options):
    """Returns each route's delay until the swap, and its pause, in seconds."""
    size, ranks = int(2 * layout.parameters), layout.replica_ranks
    plan, sent = Plan((), size, 256 << 20, ranks), Counter()
    for part in plan.parts(layout.trainer_ranks):
        sent[part.rank] += part.size
    transfer = max(plan.share_size, *sent.values()) / (options.link * 1e9 * options.share_of_flat)
    swap = scale.PAUSE + (size - plan.share_size) / (options.gather * 1e9)
    if plan.share_size > GPU_BYTES / 4:  # The stage is on the host, and is read twice.
        swap += 2 * plan.share_size / (options.pcie * 1e9)
    return {
        "none": (0, 0),
        "broadcast": (0, transfer + swap) if ranks > 1 else (transfer, swap),
        "gRPC": (layout.replicas * size / STREAM_RATE, swap),
    }


def job(layout, refit, pause):
    lengths = np.random.default_rng(0).geometric(1 / MEAN_LENGTH, (1 << 12, scale.GROUP))
    work = layout.active / HEADLINE_PARAMETERS
    each, fixed = np.polyfit(list(scale.DECODE_STEPS), list(scale.DECODE_STEPS.values()), 1)
    decode = fixed + 2 * layout.parameters / layout.replica_ranks / MEMORY_RATE
    running = scale.MAX_RUNNING
    return SimulationInputs(
        tuple(Work(tuple(row)) for row in lengths.clip(max=MAX_LENGTH).tolist()),
        ReplicaRates(running, 2 * running // scale.GROUP, decode=decode, decode_each=each),
        TrainerRates(
            scale.MICRO_BATCH_TOKENS,
            scale.LEARN_EACH * work / layout.trainer_ranks,
            control=scale.CONTROL,
            refit=refit,
            pause=pause,
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--link", type=float, default=50, help="a GPU's network link, in GB/s")
    parser.add_argument("--share-of-flat", type=float, default=0.9, help="what a transfer gets")
    parser.add_argument("--gather", type=float, default=200, help="a replica's all-gather, in GB/s")
    parser.add_argument("--pcie", type=float, default=50, help="from the host to a GPU, in GB/s")
    options, grpo = parser.parse_args(), GrpoConfig(prompts_per_step=PROMPTS, max_lag=2)
    print(f"{'Simulated':<12}{'refit':<12}{'delay, s':>10}{'pause, s':>10}{'a step, s':>11}")
    for name, layout in MODELS.items():
        for route, (delay, pause) in costs(layout, options).items():
            step = simulate(job(layout, delay, pause), grpo, layout.replicas, 15).step
            print(f"{name:<12}{route:<12}{delay:>10.2f}{pause:>10.2f}{step:>11.1f}", flush=True)


if __name__ == "__main__":
    main()
