"""Simulated: step time, trainer idle time and refit time from 1 to 512 replicas, at each lag.

The job is the headline workload, 32 times over: 1,024 prompts a step, and a trainer 32 times as
fast. Rates are those that docs/performance.md gives for an H100, each side alone on its GPU.
"""

import argparse

import numpy as np

from paceline.config.schema import GrpoConfig
from paceline.simulation.inputs import ReplicaRates, SimulationInputs, TrainerRates, Work
from paceline.simulation.run import simulate

PROMPTS, GROUP, MEAN_LENGTH, MAX_LENGTH = 32, 8, 256, 2048
MAX_RUNNING, MICRO_BATCH_TOKENS = 512, 8192
DECODE_STEPS = {8: 3.01e-3, 256: 256 / 29_538}
"""Seconds, by how many completions run."""
LEARN_EACH = 1.337 / 65_480
BROADCAST, STREAM, DELTA, PAUSE = 0.536, 6.3, 1 / 72, 0.028
CONTROL = 3.3e-3
"""Measured for a group and a replica's refit together, and charged here for each."""

ROUTES = {
    "a broadcast": {"refit": BROADCAST, "refit_each": CONTROL},
    "deltas over gRPC": {"refit": 0, "refit_each": CONTROL + STREAM * DELTA},
}
FLEETS, LAGS = (1, 8, 32, 64, 128, 512), (0, 1, 4, 8)


def job(times, route, seed):
    dice = np.random.default_rng(seed)
    lengths = dice.geometric(1 / MEAN_LENGTH, (1 << 15, GROUP)).clip(max=MAX_LENGTH)
    each, fixed = np.polyfit(list(DECODE_STEPS), list(DECODE_STEPS.values()), 1).tolist()
    return SimulationInputs(
        tuple(Work(tuple(row)) for row in lengths.tolist()),
        ReplicaRates(MAX_RUNNING, 2 * MAX_RUNNING // GROUP, decode=fixed, decode_each=each),
        TrainerRates(MICRO_BATCH_TOKENS, LEARN_EACH / times, control=CONTROL, pause=PAUSE, **route),
    )


def table(title, inputs, prompts, steps):
    print(f"\nSimulated, with {title}: seconds a step, trainer idle, seconds a refit")
    print("replicas" + "".join(f"{f'max_lag {lag}':>24}" for lag in LAGS))
    for size in FLEETS:
        runs = (GrpoConfig(prompts_per_step=prompts, max_lag=lag) for lag in LAGS)
        outcomes = (simulate(inputs, grpo, size, steps) for grpo in runs)
        cells = (f"{o.step:12.1f} {o.waiting / o.step:4.0%} {o.refit:6.2f}" for o in outcomes)
        print(f"{size:8}" + "".join(cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=int, default=32, help="the job over the headline's")
    parser.add_argument("--steps", type=int, default=15, help="measured, after warm-up")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for title, route in ROUTES.items():
        inputs = job(options.times, route, options.seed)
        table(title, inputs, PROMPTS * options.times, options.steps)


if __name__ == "__main__":
    main()
