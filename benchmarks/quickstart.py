"""The quick start on a CPU, beside TRL's GRPOTrainer: the cost of a step, and of a reward.

Costs are CPU-seconds of a command's whole process tree, with one thread a process. Other work on
the machine hardly changes those, and they give no credit for sampling while training.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks import harness
from paceline.config import load_config
from paceline.processes import kill_tree, tied_to_this_process

CONFIG = Path(__file__).parents[1] / "examples/quickstart.yaml"
# TRL gets the huge pages that the `paceline` command asks for.
ENV = {"OMP_NUM_THREADS": "1", "THP_MEM_ALLOC_ENABLE": "1", "CUDA_VISIBLE_DEVICES": ""}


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


def prepare(options):
    """Settings for both sides: one order of the prompts, and no evaluation inside the run."""
    options.work.mkdir(parents=True, exist_ok=True)
    lines = Path(load_config(CONFIG, []).data.train).read_text().splitlines(keepends=True)
    random.Random(options.seed).shuffle(lines)
    (prompts := options.work.absolute() / "prompts.jsonl").write_text("".join(lines))
    return [
        f"data.train={prompts}",
        "data.shuffle=false",
        "data.eval=null",
        "eval.samples=1",
        f"grpo.steps={options.steps}",
        f"run.seed={options.seed}",
        f"run.checkpoint_every={options.every}",
        f"run.keep_checkpoints={options.steps}",
    ]


def cost_of_a_step(name, rows):
    # Paceline samples one batch ahead, so its first step and its last are unlike the others.
    first, *steps, _ = rows
    parts = {kind: cpu / len(steps) for kind, cpu in (steps[-1]["cpu"] - first["cpu"]).items()}
    costs = [(b["cpu"] - a["cpu"]).total() for a, b in zip(rows, steps, strict=False)]
    tokens = statistics.fmean(row["tokens/completion"] for row in steps)
    print(
        f"{name}: {statistics.fmean(costs):.1f} CPU-s a step ({min(costs):.1f}-{max(costs):.1f}) "
        f"for {tokens:.0f} tokens; {first['cpu'].total():.0f} CPU-s to the end of step 1;",
        ", ".join(f"{kind} {cpu:.1f}" for kind, cpu in parts.items()),
    )
    return statistics.fmean(costs)


def cost_of(reward, curve):
    """Where a line through the (CPU-seconds, reward) points first reaches `reward`."""
    place = next(place for place, (_, found) in enumerate(curve) if found >= reward)
    (before, low), (after, high) = curve[place - 1], curve[place]
    return before + (after - before) * (reward - low) / (high - low)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--every", type=int, default=3, help="steps between evaluations")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"), help="for scratch")
    options = parser.parse_args()
    os.environ |= ENV
    overrides, costs, curves = prepare(options), {}, {}
    untrained = held_out_reward(load_config(CONFIG, []).model.name)
    sides = {
        "paceline": ([*harness.PACELINE, "train"], "checkpoints/step_{}"),
        "trl": ([sys.executable, "-m", "benchmarks.trl_quickstart"], "checkpoint-{}"),
    }
    for name, (command, checkpoint) in sides.items():
        folder = harness.fresh_folder(options.work.absolute() / CONFIG.name, f"quickstart-{name}")
        rows = metered([*command, CONFIG, *overrides, f"run.dir={folder.root}"], folder)
        costs[name], curves[name] = cost_of_a_step(name, rows), [(0, untrained)]
        for row in rows[options.every - 1 :: options.every]:
            reward = held_out_reward(folder.root / checkpoint.format(row["step"]))
            curves[name].append((row["cpu"].total(), reward))
        print(", ".join(f"{reward:.3f} at {cpu:.0f} CPU-s" for cpu, reward in curves[name]))
    print(f"A step: {costs['trl'] / costs['paceline']:.2f}x")
    if (goal := min(max(reward for _, reward in curve) for curve in curves.values())) > untrained:
        ours, theirs = (cost_of(goal, curve) for curve in curves.values())
        print(f"To {goal:.3f}: {ours:.0f} against {theirs:.0f} CPU-s, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
