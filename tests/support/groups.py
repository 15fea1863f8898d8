"""Made-up groups for the learner and the loop's other parts."""

import numpy as np

from paceline.config import Config
from paceline.types import Completion, Group, Prompt
from trainer_svc.algorithm.advantages import completion_advantages
from trainer_svc.batching.packing import Packer


def completion(tokens, reward=1.0, logprobs=None, versions=None):
    return Completion(
        tokens=np.array(tokens, np.int32),
        logprobs=np.array([-4.0] * len(tokens) if logprobs is None else logprobs, np.float32),
        versions=np.array(versions or [0] * len(tokens), np.int32),
        text="",
        reward=reward,
        finish_reason="stop",
    )


def group(prompt, completions, row=0):
    return Group(Prompt(row, 0, np.array(prompt, np.int32), {"prompt": ""}), completions)


def uneven_groups(seed=0):
    """Pad ids in prompts and completions, a lone token, and ratios on both sides of each clip."""
    rng = np.random.default_rng(seed)

    def random(length, reward):
        return completion(rng.integers(3, 64, length), reward, rng.uniform(-7, -3, length))

    return [
        group([1, 2, 20, 2], [completion([5, 6, 2], 0.35), random(1, 0.95), random(9, 0.35)]),
        group([1], [random(4, 1.0), random(2, None), random(7, 0.0), random(5, 1.0)], row=1),
        group(rng.integers(3, 64, 13), [random(6, -2.0), random(11, 0.5)], row=2),
    ]


def settings(**sections):
    return Config(
        model={"name": "unused"}, data={"train": "unused"}, **{"reward": "math"} | sections
    )


def micro_batches(groups, budget=10_000, **sections):
    return packed(settings(trainer={"micro_batch_tokens": budget}, **sections), groups)


def packed(config, groups):
    packer, found = Packer(config.trainer.micro_batch_tokens), []
    for one in groups:
        pairs = zip(one.completions, completion_advantages(config, one), strict=True)
        scored = [(c, advantage) for c, advantage in pairs if advantage is not None]
        found += packer.add(one.prompt, scored)
    return [*found, *packer.flush()]


async def arriving(groups):
    for one in groups:
        yield one
