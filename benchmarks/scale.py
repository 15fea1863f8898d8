"""Simulated: step time, trainer idle time and refit time from 1 to 512 replicas, at each lag.

The job is the headline workload, 32 times over: 1,024 prompts a step, and a trainer 32 times as
fast. Rates are those of docs/performance.md. That page has no decode rate, so one is solved for
from the headline run's waiting time, given an assumed cost for a decode step of one completion.
"""

import argparse
import bisect
import dataclasses

import numpy as np

from paceline.config.schema import Grpo
from paceline.simulation.inputs import Inputs, ReplicaRates, TrainerRates, Work
from paceline.simulation.run import simulate

# The headline run on an H100.
HEADLINE = Grpo(prompts_per_step=32, group_size=8, max_lag=4)
STEP, WAITING, TOKENS, MEAN_LAG = 67.5 / 20, 0.12, 1_304_987 / 20, 1.8
MEAN_LENGTH, MAX_LENGTH, MAX_RUNNING, MICRO_BATCH_TOKENS = 256, 2048, 512, 8192
BROADCAST, STREAM, DELTA, PAUSE = 0.414, 5.2, 1 / 71, 0.018
CONTROL = 2.1e-3
"""Measured for a group and a replica's refit together, and charged here for each."""

ROUTES = {
    "a broadcast": {"refit": BROADCAST, "refit_each": CONTROL},
    "deltas over gRPC": {"refit": 0, "refit_each": CONTROL + STREAM * DELTA},
}
FLEETS, LAGS = (1, 8, 32, 64, 128, 512), (0, 1, 4, 8)


def headline(decode, seed):
    """The inputs with which one replica keeps the trainer waiting as long as it really did."""
    dice = np.random.default_rng(seed)
    lengths = dice.geometric(1 / MEAN_LENGTH, (1 << 15, HEADLINE.group_size)).clip(max=MAX_LENGTH)
    groups = tuple(Work(tuple(row)) for row in lengths.tolist())
    learn_each = STEP * (1 - WAITING) / TOKENS
    trainer = TrainerRates(
        MICRO_BATCH_TOKENS, learn_each, control=CONTROL, pause=PAUSE, **ROUTES["a broadcast"]
    )

    def inputs(nanoseconds):
        capacity = 2 * MAX_RUNNING // HEADLINE.group_size
        replica = ReplicaRates(MAX_RUNNING, capacity, decode=decode, decode_each=nanoseconds / 1e9)
        return Inputs(groups, replica, trainer)

    def waiting(nanoseconds):
        outcome = simulate(inputs(nanoseconds), HEADLINE, 1, 100)
        return outcome.waiting / outcome.step

    rates = range(0, 100_000, 100)
    return inputs(rates[bisect.bisect(rates, WAITING, key=waiting)])


def table(title, inputs, prompts, lags, steps):
    print(f"\nSimulated, with {title}: seconds a step, trainer idle, seconds a refit")
    print("replicas" + "".join(f"{f'max_lag {lag}':>24}" for lag in lags))
    for size in FLEETS:
        runs = (Grpo(prompts_per_step=prompts, max_lag=lag) for lag in lags)
        outcomes = (simulate(inputs, grpo, size, steps) for grpo in runs)
        cells = (f"{o.step:12.1f} {o.waiting / o.step:4.0%} {o.refit:6.2f}" for o in outcomes)
        print(f"{size:8}" + "".join(cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decode-ms", type=float, default=4, help="a step of one completion")
    parser.add_argument("--times", type=int, default=32, help="the job over the headline's")
    parser.add_argument("--steps", type=int, default=15, help="measured, after warm-up")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    inputs = headline(options.decode_ms / 1000, options.seed)
    rates, outcome = inputs.replica, simulate(inputs, HEADLINE, 1, 100)
    print(
        f"A decode step: {1e3 * rates.decode:g} ms, and {1e6 * rates.decode_each:.1f} us a "
        f"completion. The headline's mean lag: {outcome.lag:.2f} simulated, {MEAN_LAG} real"
    )
    for title, route in ROUTES.items():
        learn_each = inputs.trainer.learn_each / options.times
        trainer = dataclasses.replace(inputs.trainer, learn_each=learn_each, **route)
        prompts = HEADLINE.prompts_per_step * options.times
        table(title, dataclasses.replace(inputs, trainer=trainer), prompts, LAGS, options.steps)


if __name__ == "__main__":
    main()
