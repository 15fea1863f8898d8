"""The maths: from a group's rewards to advantages, and from logprobs to a loss."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.config import Config
from paceline.config.algorithm import Algorithm
from paceline.errors import PacelineError
from paceline.losses import Loss, Tokens
from paceline.rewards.veto import VETO, with_vetoes_last
from paceline.types import Completion

_MAX_LOG_RATIO = 20.0  # Keeps exp() finite, and with it every gradient.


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


def advantages(rewards: Sequence[float | None], kind: str = "normalised") -> list[float]:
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


def share(config: Config, length: int) -> tuple[float, int]:
    """For a completion: the factor on each token's loss, and what it adds to the divisor."""
    return {
        "token": (1.0, length),
        "sequence": (1 / length, 1),
        "sum": (1.0, 1),
        "constant": (1.0, config.sampling.max_new_tokens),
    }[config.algorithm.average]


def token_losses(settings: Algorithm, tokens: Tokens, own_loss: Loss | None = None) -> Tensor:
    """[tokens]."""
    losses = own_loss(tokens) if own_loss else _policy_losses(settings, tokens)
    if getattr(losses, "shape", None) != tokens.logprobs.shape or not losses.requires_grad:
        raise PacelineError("algorithm.loss must return one loss a token, with a gradient")
    if settings.correction not in ("ratio", "none"):
        losses = losses * _importance_weights(settings, tokens)
    if tokens.reference_logprobs is not None:
        gap = (tokens.reference_logprobs - tokens.logprobs).clamp(max=_MAX_LOG_RATIO)
        losses = losses + settings.kl * (gap.exp() - gap - 1)
    if tokens.entropy is not None:
        losses = losses - settings.entropy * tokens.entropy
    return losses


def _policy_losses(settings: Algorithm, tokens: Tokens) -> Tensor:
    log_ratio, advantages = tokens.logprobs - tokens.old_logprobs, tokens.advantages
    if settings.ratio == "sequence":
        log_ratio = tokens.completion_mean(log_ratio)
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    if settings.ratio_cap:
        ratio = torch.where(advantages < 0, ratio.clamp(max=settings.ratio_cap), ratio)
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.objective == "reinforce":
        return -clipped.detach() * advantages * tokens.logprobs
    return -torch.minimum(ratio * advantages, clipped * advantages)


def _importance_weights(settings: Algorithm, tokens: Tokens) -> Tensor:
    """How much likelier the trainer found each token, as the step began, than its sampler did."""
    gap = tokens.old_logprobs - tokens.sampler_logprobs
    if settings.correction_level == "sequence":
        gap = tokens.completion_sum(gap)
    weights = gap.clamp(max=_MAX_LOG_RATIO).exp()
    if settings.correction == "decoupled":
        return weights
    bounded = weights.clamp(settings.correction_min, settings.correction_max)
    return bounded if settings.correction == "truncated" else weights * (weights == bounded)


def learning_rate(config: Config, step: int) -> float:
    """For step 1 and on. Neither the first step nor the last gets a rate of 0."""
    settings, warm = config.trainer, config.trainer.warmup_steps
    if step <= warm:
        return settings.lr * step / warm
    done = (step - 1 - warm) / (config.grpo.steps - warm)
    left = {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.min_lr + (settings.lr - settings.min_lr) * left[settings.decay]
