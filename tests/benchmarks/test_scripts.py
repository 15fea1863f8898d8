"""The benchmarks call Paceline below its stable surface, so each must be seen to still run."""

import os
import pkgutil
import re
import subprocess
import sys

import pytest

import benchmarks
from benchmarks.fleet import TrivialEngine
from benchmarks.simulator import SleepingEngine
from rollout_svc.engines.base import Request
from rollout_svc.engines.sampling_params import SamplingParams
from tests.support.project import write_rows

GSM8K = "--gsm8k=train.jsonl"
SMALLEST = {
    "checkpoint --ranks 1 --layers 1": r"Written, MiB: [1-9]",
    "commands --turns 1": r"paceline status +\d",
    f"decode {GSM8K} --turns 1 --engines transformers": r"through gRPC: [1-9]",
    "dispatch --replicas 8 --steps 1": r"8 replicas: \d",
    "families --hidden 64 --only gemma2": r"gemma2 +sampling \d",
    "fleet --replicas 1 --steps 40": r"1 replicas: \d",
    "lag --lags 1 --seeds 1 grpo.steps=2": r"max_lag 1, .* step 0: 0\.\d",
    "large_data --formats jsonl --rows 100": r"100 rows: +\d",
    f"learner {GSM8K} trainer.backend=transformers": r"recomputed: \d",
    "refit_ranks --ranks 2 --mib 16 --repeats 1": r"MiB a receiver +8\.000",
    "refit_scale": r"235B-A22B +broadcast +\d",
    "scale --times 1 --steps 2": r" 512 +\d",
    "simulator --lags 1 --replicas 1 --steps 3": r"1 +1 +\d\.\d\d +\d\.\d\d",
    f"suite {GSM8K} --only lora-7b --engine transformers --steps 1": r"mismatch 1\.000",
    "transfer --repeats 1": r"Paceline's refit +\d",
    "view --rollouts 2000": r"view: a rare word +\d",
}


def python(*arguments, folder):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # Without a GPU, the workloads shrink.
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.benchmarks
@pytest.mark.parametrize("command", SMALLEST, ids=lambda command: command.split()[0])
def test_a_benchmark_prints_its_figures(command, tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"question": f"What is {n} + 1?"} for n in range(32)])
    printed = python("-m", *f"benchmarks.{command}".split(), folder=tmp_path)
    assert re.search(SMALLEST[command], printed), printed


@pytest.mark.slow
def test_every_benchmark_can_be_imported(tmp_path):
    """That is all for those that take minutes at any size."""
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert {"benchmarks.recovery", "benchmarks.learning.trl_run"} <= set(names)
    python("-c", f"import {', '.join(names)}", folder=tmp_path)


@pytest.mark.parametrize(
    ("kind", "length", "expected"),
    [
        (TrivialEngine, 1, [([0], "length"), ([0], "length")]),
        (SleepingEngine, 4, [([0, 0, 0, 0], "length"), ([0, 0, 1], "stop")]),
    ],
)
def test_a_stand_in_engine_finishes_its_samples_through_its_outputs(kind, length, expected):
    engine, request = kind(), Request([0], [0, 2], SamplingParams(length), frozenset({1}))
    engine.add(request)
    for _ in range(length):
        engine.step().extend_samples()
    assert [(sample.tokens, sample.finish_reason) for sample in request.samples] == expected
    assert not engine.step().samples
