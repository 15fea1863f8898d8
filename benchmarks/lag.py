"""Held-out reward against steps at several lags, on the task of tests/support/letters.py.

A prompt is a letter, a digit and a sign, in any order. A tiny model is pre-trained to repeat any
one of the three, and is then rewarded for repeating the letter. Needs no GPU.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
import uvloop

from benchmarks import fleet, harness
from tests.support.letters import HELD_OUT, REWARD, TRAIN, pretrained_model
from tests.support.models import save_tiny_model
from tests.support.project import write_rows


def prepare(work):
    save_tiny_model(work / "model", "qwen3", pretrained_model())
    for name, words in ("train", TRAIN), ("eval", HELD_OUT):
        write_rows(work / f"{name}.jsonl", [{"prompt": w, "answer": max(w)} for w in words])
    (work / "reward.py").write_text(REWARD)
    settings = {
        "model": {"name": "./model"},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "reward": "reward.py:letter",
        "scoring": {"workers": 1},
        "grpo": {"steps": 30, "prompts_per_step": 16, "group_size": 8},
        "sampling": {"max_new_tokens": 3},
        "eval": {"every": 10, "samples": 4},
        "trainer": {"lr": 1e-4},
        "run": {"checkpoint_every": 0},
    }
    (work / "config.yaml").write_text(json.dumps(settings))
    return work / "config.yaml"


async def train(config, *overrides):
    """The replica lives in this process, which saves each run an import of torch."""
    folder = harness.fresh_folder(config, "run")
    async with fleet.running(config, folder, 1, *overrides) as (_, until):
        await until(folder.model.exists)
    return folder.read_metrics()


def summary(lag, runs):
    """Means over the seeds, with their range."""
    mean_lag = statistics.fmean(row["lag/mean"] for rows in runs for row in rows[1:])
    parts = [f"max_lag {lag}, mean lag {mean_lag:.2f}"]
    for rows in zip(*runs, strict=True):
        if rewards := [row["eval/reward"] for row in rows if "eval/reward" in row]:
            spread = f"{min(rewards):.2f}-{max(rewards):.2f}"
            parts.append(f"step {rows[0]['step']}: {statistics.fmean(rewards):.2f} ({spread})")
    return "; ".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 1, 4])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="a.b=value")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        config = prepare(Path(work))
        for lag in options.lags:
            settings = f"grpo.max_lag={lag}", *options.overrides
            seeds = (f"run.seed={seed}" for seed in range(options.seeds))
            runs = [uvloop.run(train(config, seed, *settings)) for seed in seeds]
            print(summary(lag, runs), flush=True)


if __name__ == "__main__":
    main()
