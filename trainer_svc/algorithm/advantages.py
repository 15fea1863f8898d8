"""Turns a group's rewards into advantages."""

import statistics
from collections.abc import Sequence

from paceline.config import Config
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.types import Completion


def shaped_reward(config: Config, completion: Completion) -> float | None:
    settings, most = config.algorithm, config.sampling.max_new_tokens
    if completion.reward is None or not (zone := settings.overlong_zone * most):
        return completion.reward
    excess = max(0, len(completion.tokens) - (most - zone))
    return completion.reward - settings.overlong_penalty * excess / zone


def shaped_rewards(config: Config, completions: Sequence[Completion]) -> list[float | None]:
    """Returns a group's rewards after the length penalty. A vetoed completion stays the last."""
    return with_vetoes_last(
        [VETO if c.is_vetoed else shaped_reward(config, c) for c in completions]
    )


def group_advantages(rewards: Sequence[float | None], kind: str = "normalised") -> list[float]:
    """An unscored completion is left out of the baseline, and gets 0."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:  # Otherwise rounding would be blown up into a signal.
        return [0.0] * len(rewards)
    mean = statistics.fmean(scored)
    scale = {
        "normalised": 1 / (statistics.stdev(scored) + 1e-6),
        "centred": 1,
        "leave_one_out": len(scored) / (len(scored) - 1),
    }[kind]
    return [0.0 if reward is None else (reward - mean) * scale for reward in rewards]
