"""Gives a rank its tokens and targets of a micro-batch: all, but under context parallelism."""

from datetime import timedelta
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config.trainer import TrainerConfig
from paceline.distributed.process_group import COLLECTIVE_SECONDS
from paceline.kernels.context_attention import ContextParallelBatch
from paceline.kernels.varlen_attention import AttentionMetadata, gather
from paceline.models.vision import MultiModalInputs, Vision
from paceline.torch_utils.devices import to_device
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.logprobs import TargetLogprobs, labels_of


def aligned_tokens(dtype: torch.dtype) -> int:
    """Returns the multiple to pad a batch to. Hybrids multiply matrices of [channels, tokens], and
    tensor cores are slow on rows that are not a multiple of 16 bytes."""
    return 1 if dtype == torch.float32 else 8


def context_group(trainer: TrainerConfig) -> dist.ProcessGroup | None:
    """Returns the ranks that share this one's micro-batches. Every rank must ask.

    To FSDP and to Megatron they are neighbouring data-parallel ranks, whose gradients are summed.
    """
    if trainer.context_parallel == 1:
        return None
    ranks = np.arange(trainer.ranks).reshape(-1, trainer.context_parallel, trainer.tensor_parallel)
    groups = ranks.swapaxes(1, 2).reshape(-1, trainer.context_parallel).tolist()
    own, _ = dist.new_subgroups_by_enumeration(groups, timedelta(seconds=COLLECTIVE_SECONDS))
    return cast(dist.ProcessGroup, own)


class ContextShard:
    """Holds this rank's inputs, which are padded to a `multiple`, and the targets they predict."""

    def __init__(
        self,
        micro_batch: MicroBatch,
        group: dist.ProcessGroup | None,
        device: torch.device,
        multiple: int = 1,
    ) -> None:
        rank, ranks = (group.rank(), group.size()) if group else (0, 1)
        tree, size = micro_batch.tree, len(micro_batch.tree.inputs)
        spare = -size % (ranks * multiple)
        self._tree, self._spare = tree, spare
        whole = AttentionMetadata.of([*tree.paths, *np.arange(size, size + spare)[:, None]], device)
        self.batch = ContextParallelBatch(whole, group) if group else whole
        self.tokens = to_device(np.pad(tree.inputs, (0, spare))[rank::ranks], device)
        self.positions = whole.positions[rank::ranks]
        self.experts: Tensor | None = None
        if (experts := tree.experts()) is not None:
            padded = np.pad(experts, [(0, spare), (0, 0)], "edge")
            self.experts = to_device(padded[rank::ranks], device)

        own = np.flatnonzero(tree.logit_indices % ranks == rank)
        self._group, self._own, self._count = group, own, len(tree.logit_indices)
        # A rank without targets computes another's, unused, to join the backward pass.
        computed = own if len(own) else np.zeros(1, int)
        self.labels = labels_of(micro_batch, device, computed)
        self._rows = to_device(tree.logit_indices[computed] // ranks, device)

    def multimodal_inputs(self, vision: Vision) -> MultiModalInputs:
        segments = [
            (branch.prompt.tokens, branch.prompt.images, shared, len(branch.tokens))
            for branch, shared in self._tree.segments
        ]
        return vision.multimodal_inputs([*segments, ((), (), 0, self._spare)])

    def before_targets(self, hidden: Tensor) -> Tensor:
        """Picks, from this rank's [tokens, hidden], the state that predicts each of `labels`."""
        return gather(hidden, self._rows)

    def join(self, own: TargetLogprobs) -> TargetLogprobs:
        """Returns all ranks' results, as a loss may span a sequence. Only `own` has a gradient."""
        if not self._group:
            return own
        values = torch.stack([one for one in own if one is not None], 1)[: len(self._own)]
        index = (to_device(self._own, values.device),)
        whole = values.new_zeros(self._count, values.shape[1]).index_put(index, values.detach())
        dist.all_reduce(whole, group=self._group)
        return TargetLogprobs(*(one.clone() for one in whole.index_put(index, values).unbind(1)))
