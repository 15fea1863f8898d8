"""Computes logprobs from hidden states, and the loss from logprobs, for both learners."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline.config import Config
from paceline.losses import Tokens, load_loss
from paceline.models.memory import GPU_LOGITS
from paceline.torch_utils.compiling import fused_on_gpu
from paceline.torch_utils.devices import to_device
from trainer_svc.algorithm.losses import is_clipped, loss_weight, reference_kl, token_losses
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.base import ForwardOutput

LOGITS_PER_CHUNK = {"cuda": GPU_LOGITS, "cpu": 1 << 25}


class TargetLogprobs(NamedTuple):
    """Holds each target's logprob and, if the loss needs it, the entropy there, as [targets]."""

    logprobs: Tensor
    entropy: Tensor | None = None

    @classmethod
    def cat(cls, parts: Sequence[Any]) -> Self:
        fields = zip(*parts, strict=True)
        return cls(*(torch.cat(field) for field in fields if field[0] is not None))


@dataclass(frozen=True)
class VocabularyShard:
    """Describes the rows of the head that one rank has. Some may be padding."""

    start: int
    vocabulary: int
    join: Callable[[Tensor], Tensor]
    """Stacks each rank's tensor along a new first axis. The gradient returns to its owner."""


class Objective:
    """Computes the run's loss, and the logprobs that it takes, under its sampling settings."""

    def __init__(self, config: Config) -> None:
        self._config, self._settings = config, config.algorithm
        self._custom_loss = load_loss(self._settings.loss) if self._settings.loss else None
        self._needs_entropy = bool(self._settings.entropy or self._custom_loss)

    def loss(
        self, micro_batch: MicroBatch, policy: TargetLogprobs, reference: TargetLogprobs | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the weighted sum of the tokens' losses, and what `as_forward_output` takes.

        It is not averaged: `Learner.step` divides by the denominator of the whole batch.
        """
        logprobs = policy.logprobs

        def tensor(array: np.ndarray) -> Tensor:
            return to_device(array, logprobs.device)

        old = sampler = tensor(micro_batch.sampler_logprobs())
        if self._settings.correction != "ratio":
            start = micro_batch.start_logprobs
            old = logprobs.detach() if start is None else tensor(start)
        tokens = Tokens(
            logprobs=logprobs,
            old_logprobs=old,
            sampler_logprobs=sampler,
            advantages=tensor(micro_batch.per_target(micro_batch.advantages)),
            completion=tensor(micro_batch.per_target(range(len(micro_batch.advantages)), np.int32)),
            entropy=policy.entropy,
            reference_logprobs=None if reference is None else reference.logprobs,
        )
        lengths = [len(completion.tokens) for completion in micro_batch.completions]
        weights = [micro_batch.weight * loss_weight(self._settings, n) for n in lengths]
        losses = token_losses(self._settings, tokens, self._custom_loss)
        losses = losses * tensor(micro_batch.per_target(weights))
        with torch.no_grad():
            clipped = is_clipped(self._settings, tokens).to(logprobs.dtype)
            outputs = torch.stack([logprobs, losses, clipped, reference_kl(tokens)])
        return losses.sum(), outputs

    def logprobs_in_chunks(
        self,
        hidden: Tensor,
        project: Callable[[Tensor], Tensor],
        width: int,
        labels: list[Tensor],
        shard: VocabularyShard | None = None,
    ) -> TargetLogprobs:
        """Takes the hidden state before each target, which `project` turns into `width` logits.

        Logits exist for one chunk at a time, and are computed again in the backward pass.
        """
        chunks = math.ceil(len(hidden) * width / LOGITS_PER_CHUNK[hidden.device.type])

        def reduce(hidden: Tensor, *labels: Tensor) -> Any:
            if shard:
                return self._summarise_shard(project(hidden), shard, *labels)
            return self.logprobs_from_logits(project(hidden), *labels)

        if chunks == 1:
            parts = [reduce(hidden, *labels)]
        else:
            options: Any = {"use_reentrant": False, "preserve_rng_state": False}
            pieces = zip(*(part.tensor_split(chunks) for part in (hidden, *labels)), strict=True)
            parts = [checkpoint(reduce, *piece, **options) for piece in pieces]
        if shard:
            return _join_summaries(shard.join(torch.cat(parts)), self._needs_entropy)
        return TargetLogprobs.cat(parts)

    def logprobs_from_logits(
        self, logits: Tensor, targets: Tensor, top_k_ids: Tensor | None = None
    ) -> TargetLogprobs:
        if top_k_ids is not None:  # The sampler normalised over these alone, and so must we.
            logits = logits.gather(1, top_k_ids.clamp(min=0)).masked_fill(top_k_ids < 0, -torch.inf)
            targets = (top_k_ids == targets[:, None]).int().argmax(1)
        temperature = self._temperature(logits)
        if self._needs_entropy:
            return TargetLogprobs(*_logprobs_and_entropy(logits, targets, temperature).unbind(1))
        return TargetLogprobs(_logprobs(logits, targets, temperature))

    def _summarise_shard(
        self,
        logits: Tensor,
        shard: VocabularyShard,
        targets: Tensor,
        top_k_ids: Tensor | None = None,
    ) -> Tensor:
        rows = torch.arange(logits.shape[1], device=logits.device) + shard.start
        ids = rows[None] if top_k_ids is None else top_k_ids
        is_counted = (ids >= shard.start) & (ids <= rows[-1]) & (ids < shard.vocabulary)
        if top_k_ids is not None:
            logits = logits.gather(1, (top_k_ids - shard.start).clamp(0, len(rows) - 1))
        return _summary(logits, ids, is_counted, targets, self._temperature(logits))

    def _temperature(self, logits: Tensor) -> Tensor:
        # A Python float would enter the compiled graph as a CPU tensor.
        return logits.new_full((), self._config.sampling.temperature, dtype=torch.float32)


def labels_of(
    micro_batch: MicroBatch, device: torch.device, which: np.ndarray | slice = slice(None)
) -> list[Tensor]:
    """Returns some targets and, under top-k or top-p, the ids that each was sampled from."""
    arrays = micro_batch.targets(), micro_batch.top_k_ids()
    return [to_device(array[which], device) for array in arrays if array is not None]


def as_forward_output(stacked: Tensor) -> ForwardOutput:
    return ForwardOutput(*stacked.cpu().numpy())


@fused_on_gpu
def _summary(
    logits: Tensor, ids: Tensor, is_counted: Tensor, targets: Tensor, temperature: Tensor
) -> Tensor:
    """Returns [targets, 3] over the ids that count on this shard: the log-sum-exp, the target's
    logit or 0, and the expected logit."""
    scaled = logits.float() / temperature
    # Finite, as a shard may hold nothing that counts, and infinities would make its gradient NaN.
    masked = scaled.masked_fill(~is_counted, -1e30)
    target = (scaled * (is_counted & (ids == targets[:, None]))).sum(1)
    return torch.stack([masked.logsumexp(1), target, (masked.softmax(1) * scaled).sum(1)], 1)


def _join_summaries(summaries: Tensor, needs_entropy: bool) -> TargetLogprobs:
    totals, targets, means = summaries.unbind(2)
    total = totals.logsumexp(0)
    entropy = total - (totals.softmax(0) * means).sum(0) if needs_entropy else None
    return TargetLogprobs(targets.sum(0) - total, entropy)


@fused_on_gpu
def _logprobs(logits: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
    if not logits.is_cuda:
        return -F.cross_entropy(logits.float() / temperature, targets, reduction="none")
    # Compiled, this has a backward pass that reads the logits once, and sums nothing.
    scaled = logits.float() * temperature.reciprocal()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return scaled.where(is_target, 0).sum(1) - scaled.logsumexp(1)


@fused_on_gpu
def _logprobs_and_entropy(logits: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
    logprobs = (logits.float() / temperature).log_softmax(1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(1)  # 0 times -inf would be NaN.
    return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], entropy], 1)
