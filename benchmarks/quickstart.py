"""The quick start on a CPU, beside TRL's GRPOTrainer: the cost of a step, and of a reward.

Costs are CPU-seconds of a command's whole process tree, with one thread a process. They give no
credit for sampling while training.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks import harness
from paceline.config import load_config
from paceline.processes import kill_tree, tied_to_this_process

CONFIG = Path(__file__).parents[1] / "examples/quickstart.yaml"
# TRL gets the huge pages that the `paceline` command asks for.
ENV = {"OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
TRAIN = [*harness.PACELINE, "train"]
SIDES = {
    "TRL": ([sys.executable, "-m", "benchmarks.trl_quickstart"], [], "checkpoint-{}"),
    "Paceline at max_lag 1": (TRAIN, ["grpo.max_lag=1"], "checkpoints/step_{}"),
    "Paceline at max_lag 0": (TRAIN, ["grpo.max_lag=0"], "checkpoints/step_{}"),
}


def metered(command, folder):
    """The run's rows. Each gets the CPU-seconds spent until it appeared, by kind of process."""
    run = psutil.Popen(command, stdout=subprocess.DEVNULL, **tied_to_this_process())
    rows, spent = [], {}
    try:
        while True:
            status = run.poll()
            with contextlib.suppress(psutil.Error):
                for process in run, *run.children(recursive=True):
                    if kind := kind_of(process.cmdline()):
                        spent[process] = kind, sum(process.cpu_times()[:2])
            total = Counter()
            for kind, seconds in spent.values():
                total[kind] += seconds
            rows += [row | {"cpu": total} for row in folder.read_metrics()[len(rows) :]]
            if status is not None:
                assert status == 0, f"{command} failed"
                return rows
            time.sleep(0.2)
    finally:
        kill_tree(run.pid)


def kind_of(words):
    """None for a process that has ended."""
    known = ("trainer", "rollout", "train", "benchmarks.trl_quickstart")
    return next((kind for kind in known if kind in words), "reward") if words else None


def held_out_reward(model):
    """One evaluator, with the same seeds, scores the checkpoints of both sides."""
    command = [*harness.PACELINE, "eval", CONFIG, "--model", model]
    return json.loads(subprocess.check_output(command))["eval/reward"]


def prepare(options, seed):
    """Settings for both sides: one order of the prompts, and no evaluation inside the run."""
    options.work.mkdir(parents=True, exist_ok=True)
    lines = Path(load_config(CONFIG, []).data.train).read_text().splitlines(keepends=True)
    random.Random(seed).shuffle(lines)
    (prompts := options.work.absolute() / f"prompts-{seed}.jsonl").write_text("".join(lines))
    return [
        f"data.train={prompts}",
        "data.shuffle=false",
        "data.eval=null",
        "eval.samples=1",
        f"grpo.steps={options.steps}",
        f"run.seed={seed}",
        f"run.checkpoint_every={options.every}",
        f"run.keep_checkpoints={options.steps}",
    ]


def measure(options, side, seed, overrides):
    """The run's rows, and its held-out rewards."""
    command, own, checkpoint = SIDES[side]
    folder = harness.fresh_folder(options.work.absolute() / CONFIG.name, f"{side}, seed {seed}")
    rows = metered([*command, CONFIG, *overrides, *own, f"run.dir={folder.root}"], folder)
    steps = range(options.every, options.steps + 1, options.every)
    rewards = [held_out_reward(folder.root / checkpoint.format(step)) for step in steps]
    shutil.rmtree(folder.root)
    return rows, rewards


def cost_of_a_step(side, runs):
    # Paceline may sample a batch ahead, so its first step and its last are unlike the others.
    pairs = [pair for rows in runs for pair in itertools.pairwise(rows[:-1])]
    costs = [after["cpu"] - before["cpu"] for before, after in pairs]
    totals, kinds = [cost.total() for cost in costs], sum(costs, Counter())
    print(
        f"{side}: {fmean(totals):.1f} CPU-s a step ({min(totals):.1f}-{max(totals):.1f}) for "
        f"{fmean(row['tokens/completion'] for _, row in pairs):.0f} tokens; "
        f"{fmean(rows[0]['cpu'].total() for rows in runs):.0f} CPU-s to the end of step 1;",
        ", ".join(f"{kind} {cpu / len(costs):.1f}" for kind, cpu in kinds.items()),
    )
    return fmean(totals)


def curve_of(runs, rewards, every):
    """(CPU-seconds, reward) at each evaluation, as means over the seeds."""
    curve = []
    for index, found in enumerate(zip(*rewards, strict=True), 1):
        curve.append((fmean(rows[index * every - 1]["cpu"].total() for rows in runs), fmean(found)))
        print(
            f"  step {index * every}: {fmean(found):.2f} ({min(found):.2f}-{max(found):.2f}) "
            f"for {curve[-1][0]:.0f} CPU-s"
        )
    return curve


def cost_of(reward, curve):
    """Where a line through the (CPU-seconds, reward) points first reaches `reward`."""
    place = next(place for place, (_, found) in enumerate(curve) if found >= reward)
    (before, low), (after, high) = curve[place - 1], curve[place]
    return before + (after - before) * (reward - low) / (high - low)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--every", type=int, default=3, help="steps between evaluations")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(6)))
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="for scratch")
    options = parser.parse_args()
    os.environ |= ENV
    # Neither side is to pay for compiling its libraries. The first evaluation compiles Paceline's.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([sys.executable, "-c", "from trl import GRPOTrainer"], check=True)
    settings = {seed: prepare(options, seed) for seed in options.seeds}
    untrained, costs, curves = held_out_reward(load_config(CONFIG, []).model.name), {}, {}
    print(f"Untrained: {untrained:.2f}")
    with ThreadPoolExecutor(2) as pool:
        started = {
            side: [pool.submit(measure, options, side, *own) for own in settings.items()]
            for side in SIDES
        }
        for side, futures in started.items():
            runs, rewards = zip(*(future.result() for future in futures), strict=True)
            costs[side] = cost_of_a_step(side, runs)
            curves[side] = [(0, untrained), *curve_of(runs, rewards, options.every)]
    for side in [side for side in SIDES if side != "TRL"]:
        print(f"{side}: a step is {costs['TRL'] / costs[side]:.2f}x")
        both = curves[side], curves["TRL"]
        if (goal := min(max(reward for _, reward in curve) for curve in both)) > untrained:
            ours, theirs = (cost_of(goal, curve) for curve in both)
            print(f"  to {goal:.2f}: {ours:.0f} against {theirs:.0f} CPU-s, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
