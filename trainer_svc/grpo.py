"""The maths of GRPO."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.config import schema

_MAX_LOG_RATIO = 20.0  # Keeps exp() finite, and with it every gradient.


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Each reward in standard deviations from its group's mean. An unscored completion gets 0."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:  # Otherwise rounding would be blown up into a signal.
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(scored), statistics.stdev(scored)
    return [0.0 if r is None else (r - mean) / (deviation + 1e-6) for r in rewards]


def token_losses(
    settings: schema.Grpo,
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    reference_logprobs: Tensor | None,
) -> Tensor:
    """All are [tokens]. The ratio is to the sampler, which corrects for lag and engine alike."""
    ratio = (logprobs - sampler_logprobs).clamp(max=_MAX_LOG_RATIO).exp()
    ratio = torch.where(advantages < 0, ratio.clamp(max=settings.ratio_cap), ratio)
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    losses = -torch.minimum(ratio * advantages, clipped * advantages)
    if reference_logprobs is None:
        return losses
    gap = (reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
    return losses + settings.kl * (gap.exp() - gap - 1)
