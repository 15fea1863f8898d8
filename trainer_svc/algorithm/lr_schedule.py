"""Schedules the learning rate: a linear warm-up, then an optional decay."""

import math

from paceline.config.schema import TrainerConfig


def learning_rate(settings: TrainerConfig, step: int, steps: int) -> float:
    """Returns the rate of a step from 1 to `steps`. Neither the first nor the last gets 0."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    left = {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.min_lr + (settings.lr - settings.min_lr) * left[settings.decay]
