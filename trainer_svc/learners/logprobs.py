"""From hidden states to losses. Both learners share it.

*Picks* are [targets, 1 or 2]: each target's logprob, and its entropy if that is needed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from paceline.config import Config
from paceline.kernels.varlen_attention import gather
from paceline.losses import Tokens, load_loss
from paceline.models.memory import GPU_LOGITS
from paceline.torch_utils.devices import fused_on_gpu, to_device
from trainer_svc.algorithm.losses import loss_weight, token_losses
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.base import ForwardOutput

LOGITS_PER_CHUNK = {"cuda": GPU_LOGITS, "cpu": 1 << 25}


@dataclass(frozen=True)
class VocabularyShard:
    """The rows of the head that one rank has. Some may be padding."""

    start: int
    vocabulary: int
    join: Callable[[Tensor], Tensor]
    """Stacks each rank's tensor along a new first axis. The gradient returns to its owner."""


class Objective:
    def __init__(self, config: Config) -> None:
        self._config, self._settings = config, config.algorithm
        self._own_loss = load_loss(self._settings.loss) if self._settings.loss else None
        self._needs_entropy = bool(self._settings.entropy or self._own_loss)

    def loss(
        self, micro_batch: MicroBatch, picks: Tensor, reference: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the summed loss, and what `as_forward_output` takes."""
        logprobs, *entropy = picks.unbind(1)

        def tensor(array: np.ndarray) -> Tensor:
            return to_device(array, logprobs.device)

        old = sampler = tensor(micro_batch.sampler_logprobs())
        if self._settings.correction != "ratio":
            old = (
                logprobs.detach()
                if micro_batch.start_logprobs is None
                else tensor(micro_batch.start_logprobs)
            )
        tokens = Tokens(
            logprobs=logprobs,
            old_logprobs=old,
            sampler_logprobs=sampler,
            advantages=tensor(micro_batch.per_target(micro_batch.advantages)),
            completion=tensor(micro_batch.per_target(range(len(micro_batch.advantages)), np.int32)),
            entropy=entropy[0] if entropy else None,
            reference_logprobs=None if reference is None else reference[:, 0],
        )
        scales = [
            micro_batch.weight * loss_weight(self._config, len(c.tokens))[0]
            for c in micro_batch.completions
        ]
        losses = token_losses(self._settings, tokens, self._own_loss)
        losses = losses * tensor(micro_batch.per_target(scales))
        return losses.sum(), torch.stack([logprobs, losses]).detach()

    def picks_from_hidden(
        self,
        hidden: Tensor,
        head: Tensor,
        micro_batch: MicroBatch,
        shard: VocabularyShard | None = None,
    ) -> Tensor:
        """From hidden: [inputs, hidden] and head: [vocabulary or a shard of it, hidden].

        Logits exist for one chunk at a time, and are computed again in the backward pass.
        """
        hidden = gather(hidden, to_device(micro_batch.tree.logit_indices, hidden.device))
        chunks = math.ceil(len(hidden) * len(head) / LOGITS_PER_CHUNK[hidden.device.type])

        def reduce(hidden: Tensor, *labels: Tensor) -> Tensor:
            logits = F.linear(hidden, head)
            if shard:
                return self._summarise_shard(logits, shard, *labels)
            return self.picks_from_logits(logits, *labels)

        labels = self.labels(micro_batch, hidden.device)
        if chunks == 1:
            reduced = reduce(hidden, *labels)
        else:
            options: Any = {"use_reentrant": False, "preserve_rng_state": False}
            pieces = zip(*(part.tensor_split(chunks) for part in (hidden, *labels)), strict=True)
            reduced = torch.cat([checkpoint(reduce, *piece, **options) for piece in pieces])
        return _join_summaries(shard.join(reduced), self._needs_entropy) if shard else reduced

    def labels(self, micro_batch: MicroBatch, device: torch.device) -> list[Tensor]:
        """The targets, and the ids that each was drawn from if those were not all."""
        return [
            to_device(a, device)
            for a in (micro_batch.targets(), micro_batch.kept())
            if a is not None
        ]

    def picks_from_logits(
        self, logits: Tensor, targets: Tensor, kept: Tensor | None = None
    ) -> Tensor:
        if kept is not None:  # The sampler normalised over these alone, and so must we.
            logits = logits.gather(1, kept.clamp(min=0)).masked_fill(kept < 0, -torch.inf)
            targets = (kept == targets[:, None]).int().argmax(1)
        if self._needs_entropy:
            return _logprobs_and_entropy(logits, targets, self._temperature(logits))
        return _logprobs(logits, targets, self._temperature(logits))[:, None]

    def _summarise_shard(
        self, logits: Tensor, shard: VocabularyShard, targets: Tensor, kept: Tensor | None = None
    ) -> Tensor:
        rows = torch.arange(logits.shape[1], device=logits.device) + shard.start
        ids = rows[None] if kept is None else kept
        counts = (ids >= shard.start) & (ids <= rows[-1]) & (ids < shard.vocabulary)
        if kept is not None:
            logits = logits.gather(1, (kept - shard.start).clamp(0, len(rows) - 1))
        return _summary(logits, ids, counts, targets, self._temperature(logits))

    def _temperature(self, logits: Tensor) -> Tensor:
        # A Python float would enter the compiled graph as a CPU tensor.
        return logits.new_full((), self._config.sampling.temperature, dtype=torch.float32)


def as_forward_output(found: Tensor) -> ForwardOutput:
    return ForwardOutput(*found.cpu().numpy())


@fused_on_gpu
def _summary(
    logits: Tensor, ids: Tensor, counts: Tensor, targets: Tensor, temperature: Tensor
) -> Tensor:
    """[targets, 3]: over the ids that count here, the log-sum-exp, the target's logit or 0, and
    the expected logit."""
    scaled = logits.float() / temperature
    # Finite, as a shard may hold nothing that counts, and infinities would make its gradient NaN.
    masked = scaled.masked_fill(~counts, -1e30)
    target = (scaled * (counts & (ids == targets[:, None]))).sum(1)
    return torch.stack([masked.logsumexp(1), target, (masked.softmax(1) * scaled).sum(1)], 1)


def _join_summaries(summaries: Tensor, needs_entropy: bool) -> Tensor:
    totals, targets, means = summaries.unbind(2)
    total = totals.logsumexp(0)
    entropy = [total - (totals.softmax(0) * means).sum(0)] if needs_entropy else []
    return torch.stack([targets.sum(0) - total, *entropy], 1)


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
