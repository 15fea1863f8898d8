"""Turns logprobs and advantages into a loss."""

import torch
from torch import Tensor

from paceline.config.algorithm import AlgorithmConfig
from paceline.errors import PacelineError
from paceline.losses import Loss, Tokens

_MAX_LOG_RATIO = 20.0  # Keeps exp() finite, and with it every gradient.


def loss_weight(settings: AlgorithmConfig, length: int) -> float:
    """Returns the factor on the token losses of a completion of this length."""
    return 1 / length if settings.average == "sequence" else 1.0


def loss_denominator(settings: AlgorithmConfig, lengths: list[int], max_new_tokens: int) -> int:
    """Returns what the summed, weighted loss of completions of these lengths is divided by."""
    if settings.average == "token":
        return sum(lengths)
    return len(lengths) * (max_new_tokens if settings.average == "constant" else 1)


def token_losses(settings: AlgorithmConfig, tokens: Tokens, own_loss: Loss | None = None) -> Tensor:
    """Returns the loss of each token: the policy term, importance weight, KL and entropy."""
    losses = own_loss(tokens) if own_loss else _policy_losses(settings, tokens)
    if getattr(losses, "shape", None) != tokens.logprobs.shape or not losses.requires_grad:
        raise PacelineError("algorithm.loss must return one loss a token, with a gradient")
    if settings.correction not in ("ratio", "none"):
        losses = losses * _importance_weights(settings, tokens)
    if tokens.reference_logprobs is not None:
        losses = losses + settings.kl * reference_kl(tokens)
    if tokens.entropy is not None:
        losses = losses - settings.entropy * tokens.entropy
    return losses


def reference_kl(tokens: Tokens) -> Tensor:
    """Returns each token's k3 estimate of the KL to the reference model, or 0 without one."""
    if tokens.reference_logprobs is None:
        return torch.zeros_like(tokens.logprobs)
    gap = (tokens.reference_logprobs - tokens.logprobs).clamp(max=_MAX_LOG_RATIO)
    return gap.exp() - gap - 1


def is_clipped(settings: AlgorithmConfig, tokens: Tokens) -> Tensor:
    """Returns for each token whether clipping changes its policy loss."""
    ratio, advantages = _ratio(settings, tokens), tokens.advantages
    is_low, is_high = ratio < 1 - settings.clip_low, ratio > 1 + settings.clip_high
    if settings.objective == "reinforce":
        return (is_low | is_high) & (advantages != 0)
    is_capped = ratio > (settings.ratio_cap or torch.inf)
    return ((is_low | is_capped) & (advantages < 0)) | (is_high & (advantages > 0))


def _ratio(settings: AlgorithmConfig, tokens: Tokens) -> Tensor:
    log_ratio = tokens.logprobs - tokens.old_logprobs
    if settings.ratio == "sequence":
        log_ratio = tokens.completion_mean(log_ratio)
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def _policy_losses(settings: AlgorithmConfig, tokens: Tokens) -> Tensor:
    ratio, advantages = _ratio(settings, tokens), tokens.advantages
    if settings.ratio_cap:
        ratio = torch.where(advantages < 0, ratio.clamp(max=settings.ratio_cap), ratio)
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.objective == "reinforce":
        return -clipped.detach() * advantages * tokens.logprobs
    return -torch.minimum(ratio * advantages, clipped * advantages)


def _importance_weights(settings: AlgorithmConfig, tokens: Tokens) -> Tensor:
    """Returns the off-policy correction: the trainer's initial probability over the sampler's."""
    gap = tokens.old_logprobs - tokens.sampler_logprobs
    if settings.correction_level == "sequence":
        gap = tokens.completion_sum(gap)
    weights = gap.clamp(max=_MAX_LOG_RATIO).exp()
    if settings.correction == "decoupled":
        return weights
    bounded = weights.clamp(settings.correction_min, settings.correction_max)
    return bounded if settings.correction == "truncated" else weights * (weights == bounded)
