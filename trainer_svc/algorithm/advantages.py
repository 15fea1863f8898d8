"""Turns a group's rewards into advantages."""

import statistics
from collections.abc import Sequence

from paceline.config.algorithm import AlgorithmConfig
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.types import Completion, Group


def trainable_completions(
    settings: AlgorithmConfig, max_new_tokens: int, group: Group
) -> list[tuple[Completion, float]]:
    """Returns each completion that enters the loss, with its advantage."""
    rewards = [
        VETO if c.is_vetoed else shaped_reward(settings, max_new_tokens, c)
        for c in group.completions
    ]
    advantages = group_advantages(with_vetoes_last(rewards), settings.advantage)
    return [
        (c, advantage)
        for c, advantage in zip(group.completions, advantages, strict=True)
        if c.reward is not None and not (settings.mask_truncated and c.finish_reason == "length")
    ]


def shaped_reward(settings: AlgorithmConfig, limit: int, completion: Completion) -> float | None:
    """Returns the reward less DAPO's penalty for coming close to `limit` tokens."""
    if completion.reward is None or not (zone := settings.overlong_zone * limit):
        return completion.reward
    excess = max(0, len(completion.tokens) - (limit - zone))
    return completion.reward - settings.overlong_penalty * excess / zone


def group_advantages(rewards: Sequence[float | None], kind: str = "normalised") -> list[float]:
    """Returns each reward's advantage. A missing reward is left out of the baseline, and gets 0."""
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
