"""The learning rate of each step."""

import math

from paceline.config import Config


def learning_rate(config: Config, step: int) -> float:
    """For step 1 and on. Neither the first step nor the last gets a rate of 0."""
    settings, warm = config.trainer, config.trainer.warmup_steps
    if step <= warm:
        return settings.lr * step / warm
    done = (step - 1 - warm) / (config.grpo.steps - warm)
    left = {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.min_lr + (settings.lr - settings.min_lr) * left[settings.decay]
