"""From hidden states to the loss's gradient. Both learners share it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline.config import schema
from paceline.devices import fused_on_gpu
from trainer_svc import grpo
from trainer_svc.learners import Pass
from trainer_svc.packing import Pack

LOGITS_PER_CHUNK = {"cuda": 1 << 29, "cpu": 1 << 25}


def backward(
    settings: schema.Grpo,
    pack: Pack,
    logprobs_under: Callable[[Any, Pack], Tensor],
    model: Any,
    reference: Any | None,
) -> Pass:
    with torch.no_grad():
        reference_logprobs = None if reference is None else logprobs_under(reference, pack)
    logprobs = logprobs_under(model, pack)
    sampler_logprobs = to_device(pack.sampler_logprobs(), logprobs.device)
    advantages = to_device(pack.per_target(pack.advantages), logprobs.device)
    losses = grpo.token_losses(settings, logprobs, sampler_logprobs, advantages, reference_logprobs)
    losses.sum().backward()
    return Pass(*torch.stack([logprobs, losses]).detach().cpu().numpy())


def target_logprobs(hidden: Tensor, head: Tensor, pack: Pack, temperature: float) -> Tensor:
    """[targets], from hidden: [pack.size, hidden] and head: [vocabulary, hidden].

    Logits exist for one chunk at a time, and are computed again in the backward pass.
    """
    hidden = hidden.index_select(0, to_device(pack.predictors(), hidden.device))
    targets = to_device(pack.targets(), hidden.device)
    chunks = math.ceil(len(targets) * len(head) / LOGITS_PER_CHUNK[hidden.device.type])
    if chunks == 1:
        return _logprobs(hidden, head, targets, temperature)
    pairs = zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True)
    options = {"use_reentrant": False, "preserve_rng_state": False}
    return torch.cat([checkpoint(_logprobs, h, head, t, temperature, **options) for h, t in pairs])


def _logprobs(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return pick(F.linear(hidden, head), targets, temperature)


def pick(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    # A Python float would enter the compiled graph as a CPU tensor.
    return _pick(logits, targets, logits.new_full((), temperature, dtype=torch.float32))


@fused_on_gpu
def _pick(logits: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float() / temperature, targets, reduction="none")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Does not wait for the work that is queued on the device."""
    tensor = torch.tensor(array, dtype=torch.long if array.dtype.kind == "i" else None)
    return tensor.to(device, non_blocking=True)
