"""The learner alone: its use of the GPU, a long sequence, and the gain from sharing prompts."""

import gc
import statistics
import time

import numpy as np
import torch

from benchmarks import harness, workload
from paceline.config import load_config
from paceline.devices import default_device, synchronize
from paceline.models.spec import ModelSpec
from paceline.types import Completion, Prompt
from trainer_svc.learners import make_learner
from trainer_svc.packing import Pack

SCALE, TURNS = (1, 5) if workload.ON_GPU else (64, 1)
LONG = 32_768 // SCALE
DEVICE = default_device()


def pack(trees, prompt_length, branches, length, *, shares=True, seed=0):
    rng, packed = np.random.default_rng(seed), Pack()
    for _ in range(trees):
        prompt = Prompt(0, 0, rng.integers(3, 40_000, prompt_length, np.int32), {})
        for index in range(branches):
            tokens = rng.integers(3, 40_000, length, np.int32)
            uniform = np.full(length, -np.log(workload.MODEL.vocab_size), np.float32)
            own = prompt if shares else Prompt(0, 0, prompt.tokens, {})
            packed.add(own, Completion(tokens, uniform, 0 * tokens, "", 0, ""), (-1) ** index)
    return packed


def steps(learner, packs):
    """The seconds of each step after the first, and the gradient's norm. No weight moves."""
    seconds = []
    for _ in range(1 + TURNS):
        began = time.perf_counter()
        norm = learner.step(sum(len(found.losses) for found in learner.accumulate(packs)), 0)
        synchronize(DEVICE)
        seconds.append(time.perf_counter() - began)
    return seconds[1:], norm


def spread(seconds):
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f}-{max(seconds):.3f})"


def main():
    parser = workload.arguments(__doc__)
    parser.add_argument("--peak-tflops", type=float, default=989, help="an H100's, in bf16")
    parser.add_argument("overrides", nargs="*", help="a.b=value")
    options = parser.parse_args()
    path = workload.prepare(options)

    def build(*more):
        config = load_config(path, [f"model.max_length={LONG}", *options.overrides, *more])
        spec = ModelSpec.load(path.parent / "model", config, DEVICE)
        return make_learner(config, spec, DEVICE), spec.shape

    (learner, shape), length = build(), 1024 // SCALE
    packs = [pack(1, 1, 8, length, seed=seed) for seed in range(8)]
    seconds, _ = steps(learner, packs)
    attention = 6 * shape.layers * shape.heads * shape.head_size * length  # Causal, so half.
    flops = (6 * shape.parameters + attention) * (tokens := sum(one.size for one in packs))
    used = flops / statistics.median(seconds) / options.peak_tflops / 1e12
    print(
        f"{tokens:,} tokens and an update, {harness.hardware()}: {spread(seconds)}, {used:.0%} MFU"
    )

    sizes = length, 8, length // 8
    shared = steps(learner, [pack(1, *sizes, seed=seed) for seed in range(8)])
    apart = steps(learner, [pack(1, *sizes, shares=False, seed=seed) for seed in range(8)])
    gain = statistics.median(apart[0]) / statistics.median(shared[0])
    print(
        f"Shared prompts {spread(shared[0])}, unshared {spread(apart[0])}: {gain:.2f}x; "
        f"gradient norms {shared[1]:.5g} and {apart[1]:.5g}"
    )

    del learner
    gc.collect()
    torch.cuda.empty_cache()
    with harness.peak_gpu_gib(memory := {}):
        seconds, _ = steps(build("trainer.recompute=true")[0], [pack(1, 1, 1, LONG - 1)])
    print(f"One sequence of {LONG:,} tokens, recomputed: {spread(seconds)}", memory or "")


if __name__ == "__main__":
    main()
