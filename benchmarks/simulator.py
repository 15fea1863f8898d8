"""The simulator against real runs, at several lags and fleet sizes. Needs no GPU.

Trainer, replicas, gRPC, refit and reward processes are real. Decoding, the loss and the reward
sleep, so that each replica is as if on a device of its own, and other work matters little.
The simulator is not told for how long: it is fed from one run's records, as in `paceline report`.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path

import uvloop

from benchmarks import fleet
from paceline.config.schema import GrpoConfig
from paceline.report.pace import measure, recent_rows
from paceline.run_folder import RunFolder
from paceline.simulation.run import simulate
from rollout_svc.engines.base import StepOutput

DECODE, DECODE_EACH = 15e-3, 2e-3
PROMPTS, GROUP, MEAN_LENGTH, MAX_LENGTH = 8, 4, 16, 96
WARM_UP, COOL_DOWN = 6, 2


class SleepingEngine(fleet.TrivialEngine):
    """Continuous batching, with geometric lengths."""

    max_running = 32

    def __init__(self, *_):
        self.requests, self.running = deque(), {}

    def cancel(self, samples):
        request = samples[0].request
        self.requests = deque(other for other in self.requests if other is not request)
        self.running = {s: dice for s, dice in self.running.items() if s.request is not request}

    def step(self):
        while self.requests and len(self.running) + GROUP <= self.max_running:
            self.running |= {s: random.Random(s.seed) for s in self.requests.popleft().samples}
        time.sleep(DECODE + DECODE_EACH * len(self.running))
        output = StepOutput()
        for sample, dice in self.running.items():
            token = min(sample.request.stop_ids) if dice.random() < 1 / MEAN_LENGTH else 0
            output.samples.append(sample)
            output.tokens.append([token])
            output.logprobs.append([-0.7])
            if reason := sample.request.finish_reason(token, len(sample.tokens) + 1):
                output.finish_reasons[sample] = reason
        for sample in output.finish_reasons:
            del self.running[sample]
        return output


async def real_run(config, lag, replicas, steps):
    folder = RunFolder(config.parent / f"lag-{lag}-replicas-{replicas}")
    sleepers = Path(__file__).with_name("sleepers.py")
    overrides = [
        f"grpo.steps={WARM_UP + steps + COOL_DOWN}",
        f"grpo.prompts_per_step={PROMPTS}",
        f"grpo.group_size={GROUP}",
        f"grpo.max_lag={lag}",
        f"sampling.max_new_tokens={MAX_LENGTH}",
        f"reward={sleepers}:reward",
        f"algorithm.loss={sleepers}:loss",
        "trainer.micro_batch_tokens=192",
    ]
    async with fleet.running(config, folder, replicas, *overrides) as (_, until):
        await until(folder.model.exists)
    assert facts(folder)[1] == replicas, "a replica was late"
    return folder


def facts(folder):
    """A run's settings, its replicas, and the metrics of the steps that count."""
    rows = folder.read_metrics()[WARM_UP:-COOL_DOWN]
    sizes = {row["fleet/replicas"] for row in rows}
    assert len(sizes) == 1, f"a replica came late to {folder.root}, or left"
    return GrpoConfig(**recent_rows(folder).settings["grpo"]), sizes.pop(), rows


def compare(folders):
    """Predicts every run from the first, and then from each of the others."""
    errors, runs = {}, {folder: facts(folder) for folder in folders}
    for source, (own, *_) in runs.items():
        inputs = measure(recent_rows(source), own).inputs
        is_first = not errors
        if is_first:
            print(f"Fitted to {source.root.name}: {inputs.replica}")
            print("max_lag replicas   step: real simulated  error   waiting: real simulated")
        for target, (grpo, replicas, rows) in runs.items():
            step, waiting = (
                statistics.fmean(row[key] for row in rows)
                for key in ("time/step", "time/exposed_generation")
            )
            found = simulate(inputs, grpo, replicas, len(rows))
            error = errors[source, target] = found.step / step - 1
            if is_first:
                print(
                    f"{grpo.max_lag:7} {replicas:8} {step:12.2f} {found.step:9.2f} {error:+6.0%} "
                    f"{waiting / step:15.0%} {found.waiting / found.step:9.0%}"
                )
    if others := [abs(error) for (source, target), error in errors.items() if source != target]:
        print(
            f"Each run from each other one: {sum(error <= 0.15 for error in others)} of "
            f"{len(others)} within 15%, median {statistics.median(others):.0%}, "
            f"worst {max(others):.0%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lags", type=int, nargs="+", default=[1, 0, 4])
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--steps", type=int, default=30, help="measured, after warm-up")
    parser.add_argument("--work", type=Path, help="a new folder in which to keep the runs")
    parser.add_argument("--runs", type=Path, nargs="+", help="run folders, to compare instead")
    options = parser.parse_args()
    if options.runs:
        return compare(map(RunFolder, options.runs))
    fleet.use_engine(SleepingEngine)
    with tempfile.TemporaryDirectory() as scratch:
        config = fleet.prepare((options.work or Path(scratch)).absolute())
        shapes = itertools.product(options.lags, options.replicas)
        return compare([uvloop.run(real_run(config, *shape, options.steps)) for shape in shapes])


if __name__ == "__main__":
    main()
