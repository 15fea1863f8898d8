"""Turns a group's rewards, and its teacher's logprobs, into advantages."""

import statistics
from collections.abc import Sequence

from paceline.config import Config
from paceline.config.algorithm import AlgorithmConfig
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.types import Advantage, Completion, Group

MAX_TEACHER_GAP = 10.0
"""In nats. It keeps one token that the teacher rules out from deciding a whole update."""


def completion_advantages(config: Config, group: Group) -> list[Advantage | None]:
    """Returns each completion's advantage, or None if it stays out of the loss.

    `config` is that of the group's environment.
    """
    settings, limit = config.algorithm, config.sampling.max_new_tokens
    rewards = [
        VETO if c.is_vetoed else shaped_reward(settings, limit, c) for c in group.completions
    ]
    of_rewards = group_advantages(with_vetoes_last(rewards), settings.advantage)

    def total(completion: Completion, of_reward: float) -> Advantage | None:
        if settings.mask_truncated and completion.finish_reason == "length":
            return None
        if not len(completion.teacher_logprobs):
            return None if completion.reward is None else of_reward
        # Its expectation is minus the reverse KL to the teacher, which the update so lowers.
        gap = completion.teacher_logprobs - completion.logprobs
        return of_reward + config.teacher.weight * gap.clip(-MAX_TEACHER_GAP, MAX_TEACHER_GAP)

    return list(map(total, group.completions, of_rewards))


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
