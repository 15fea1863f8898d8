"""The learner alone: its use of the GPU, a long sequence, and the gain from sharing prompts."""

import gc
import statistics
import time

import numpy as np
import torch

from benchmarks import harness, suite, workload
from paceline.config import load_config
from paceline.models.dims import ModelDims
from paceline.models.spec import ModelSpec
from paceline.torch_utils.devices import default_device, synchronize
from paceline.types import Completion, Prompt
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.batching.prefix_tree import PrefixTree
from trainer_svc.learners.registry import make_learner

SCALE, TURNS = (1, 3) if workload.ON_GPU else (64, 1)
LENGTH, LONG = 1024 // SCALE, 32_768 // SCALE
DEVICE = default_device()


def packed(budget, groups, prompt_length, group_size, length, *, shares=True):
    """Packs of up to `budget` tokens, as a run fills them."""
    rng, micro_batches = np.random.default_rng(0), [MicroBatch()]
    uniform = np.full(length, -np.log(workload.MODEL.vocab_size), np.float32)
    for _ in range(groups):
        prompt = Prompt(0, 0, rng.integers(3, 40_000, prompt_length, np.int32), {})
        for index in range(group_size):
            tokens = rng.integers(3, 40_000, length, np.int32)
            completion = Completion(tokens, uniform, 0 * tokens, "", 0, "")
            own = prompt if shares else Prompt(0, 0, prompt.tokens, {})
            if (
                micro_batches[-1].size
                and micro_batches[-1].size + micro_batches[-1].cost(own, completion) > budget
            ):
                micro_batches.append(MicroBatch())
            micro_batches[-1].add(own, completion, (-1) ** index)
    for micro_batch in () if shares else micro_batches:
        micro_batch.tree = PrefixTree.of(
            [b._replace(owner=n) for n, b in enumerate(micro_batch.branches(), 1)]
        )
    return micro_batches


def steps(learner, micro_batches):
    """The seconds of each step after the first, and the gradient's norm. No weight moves."""
    seconds = []
    for _ in range(1 + TURNS):
        began = time.perf_counter()
        norm = learner.step(
            sum(len(found.losses) for found in learner.accumulate(micro_batches)), 0
        )
        synchronize(DEVICE)
        seconds.append(time.perf_counter() - began)
    return seconds[1:], norm


def spread(seconds):
    return f"{harness.spread(seconds, '.3f')} s"


def utilisation(learner, budget, peak_tflops, shape):
    micro_batches, ceilings = packed(budget, 8, 1, 8, LENGTH), harness.Ceilings()
    tokens, seconds = (
        sum(micro_batch.size for micro_batch in micro_batches),
        steps(learner, micro_batches)[0],
    )
    operations = 3 * workload.operations(tokens, LENGTH / 2, shape)
    median = statistics.median(seconds)
    print(
        f"{harness.hardware()} does {ceilings}\n"
        f"{tokens:,} tokens and an update: {spread(seconds)}, "
        f"{operations / median / peak_tflops / 1e12:.1%} MFU, "
        f"{median / ceilings.floor(operations):.2f} times the floor"
    )


def sharing(learner, budget):
    sizes = budget, 12, LENGTH, 8, LENGTH // 8
    shared, apart = (steps(learner, packed(*sizes, shares=shares)) for shares in (True, False))
    gain = statistics.median(apart[0]) / statistics.median(shared[0])
    print(
        f"Shared prompts {spread(shared[0])}, unshared {spread(apart[0])}: {gain:.2f}x; "
        f"gradient norms {shared[1]:.5g} and {apart[1]:.5g}"
    )


def long_sequence(learner):
    with harness.peak_gpu_gib(memory := {}):
        seconds, _ = steps(learner, packed(LONG, 1, 1, 1, LONG - 1))
    print(f"One sequence of {LONG:,} tokens, recomputed: {spread(seconds)}", memory or "")


def main():
    parser = workload.arguments(__doc__)
    parser.add_argument("--peak-tflops", type=float, default=989, help="an H100's, in bf16")
    parser.add_argument("--model", choices=suite.MODELS, default="1.5b")
    parser.add_argument("overrides", nargs="*", help="a.b=value")
    options = parser.parse_args()
    options.work /= f"suite-{options.model}"
    path = workload.prepare(options, model := suite.MODELS[options.model])

    def build(*more):
        config = load_config(path, [f"model.max_length={LONG}", *options.overrides, *more])
        spec = ModelSpec.load(path.parent / "model", config, DEVICE)
        return make_learner(config, spec, DEVICE), config.trainer.micro_batch_tokens // SCALE

    learner, budget = build()
    utilisation(learner, budget, options.peak_tflops, ModelDims.of(model.to_dict()))
    sharing(learner, budget)
    del learner
    gc.collect()
    torch.cuda.empty_cache()
    long_sequence(build("trainer.recompute=true")[0])


if __name__ == "__main__":
    main()
