"""From hidden states to the loss's gradient. Both learners share it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline.config import Config
from paceline.devices import fused_on_gpu
from paceline.losses import Tokens, load_loss
from trainer_svc import grpo
from trainer_svc.learners import Pass
from trainer_svc.packing import Pack

LOGITS_PER_CHUNK = {"cuda": 1 << 29, "cpu": 1 << 25}

Forward = Callable[[Pack], Tensor]
"""Returns *picks*, [targets, 1 or 2]: each target's logprob, and its entropy if that is needed."""


class Objective:
    def __init__(self, config: Config) -> None:
        self._config, self._settings = config, config.algorithm
        self._own_loss = load_loss(self._settings.loss) if self._settings.loss else None
        self._needs_entropy = bool(self._settings.entropy or self._own_loss)

    def backward(self, pack: Pack, forward: Forward, reference: Forward) -> Pass:
        with torch.no_grad():
            reference_logprobs = reference(pack)[:, 0] if self._settings.kl else None
        logprobs, *entropy = forward(pack).unbind(1)

        def tensor(array: np.ndarray) -> Tensor:
            return to_device(array, logprobs.device)

        old = sampler = tensor(pack.sampler_logprobs())
        if self._settings.correction != "ratio":
            old = logprobs.detach() if pack.start_logprobs is None else tensor(pack.start_logprobs)
        tokens = Tokens(
            logprobs=logprobs,
            old_logprobs=old,
            sampler_logprobs=sampler,
            advantages=tensor(pack.per_target(pack.advantages)),
            completion=tensor(pack.per_target(range(len(pack.advantages)), np.int32)),
            entropy=entropy[0] if entropy else None,
            reference_logprobs=reference_logprobs,
        )
        scales = [grpo.share(self._config, len(c.tokens))[0] for c in pack.completions]
        losses = grpo.token_losses(self._settings, tokens, self._own_loss)
        losses = losses * tensor(pack.per_target(scales))
        losses.sum().backward()
        return Pass(*torch.stack([logprobs, losses]).detach().cpu().numpy())

    def picks_from_hidden(self, hidden: Tensor, head: Tensor, pack: Pack) -> Tensor:
        """From hidden: [pack.size, hidden] and head: [vocabulary, hidden].

        Logits exist for one chunk at a time, and are computed again in the backward pass.
        """
        hidden = hidden.index_select(0, to_device(pack.predictors(), hidden.device))
        chunks = math.ceil(len(hidden) * len(head) / LOGITS_PER_CHUNK[hidden.device.type])

        def picks(hidden: Tensor, *labels: Tensor) -> Tensor:
            return self.picks_from_logits(F.linear(hidden, head), *labels)

        parts = [hidden, *self.labels(pack, hidden.device)]
        if chunks == 1:
            return picks(*parts)
        options: Any = {"use_reentrant": False, "preserve_rng_state": False}
        pieces = zip(*(part.tensor_split(chunks) for part in parts), strict=True)
        return torch.cat([checkpoint(picks, *piece, **options) for piece in pieces])

    def labels(self, pack: Pack, device: torch.device) -> list[Tensor]:
        """The targets, and the ids that each was drawn from if those were not all."""
        return [to_device(a, device) for a in (pack.targets(), pack.kept()) if a is not None]

    def picks_from_logits(
        self, logits: Tensor, targets: Tensor, kept: Tensor | None = None
    ) -> Tensor:
        if kept is not None:  # The sampler normalised over these alone, and so must we.
            logits = logits.gather(1, kept.clamp(min=0)).masked_fill(kept < 0, -torch.inf)
            targets = (kept == targets[:, None]).int().argmax(1)
        # A Python float would enter the compiled graph as a CPU tensor.
        temperature = logits.new_full((), self._config.sampling.temperature, dtype=torch.float32)
        if self._needs_entropy:
            return _logprobs_and_entropy(logits, targets, temperature)
        return _logprobs(logits, targets, temperature)[:, None]


@fused_on_gpu
def _logprobs(logits: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float() / temperature, targets, reduction="none")


@fused_on_gpu
def _logprobs_and_entropy(logits: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
    logprobs = (logits.float() / temperature).log_softmax(1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(1)  # 0 times -inf would be NaN.
    return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], entropy], 1)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Does not wait for the work that is queued on the device."""
    tensor = torch.tensor(array, dtype=torch.long if array.dtype.kind == "i" else None)
    return tensor.to(device, non_blocking=True)
