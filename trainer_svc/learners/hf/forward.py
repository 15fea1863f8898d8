"""Runs a Transformers model on a micro-batch: packed if it passed the probe, or else padded."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import Config
from paceline.models import padded
from paceline.models.head import logits_of
from paceline.models.moe import Routers
from paceline.models.packed.forward import hidden_states
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec
from paceline.torch_utils.devices import to_device
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.batching.prefix_tree import PrefixTree
from trainer_svc.learners.context_shard import ContextShard, aligned_tokens, context_group
from trainer_svc.learners.logprobs import Objective, TargetLogprobs, labels_of


class Forward:
    """Computes the logprobs of a micro-batch's targets."""

    def __init__(
        self, config: Config, spec: ModelSpec, device: torch.device, is_sharded: bool
    ) -> None:
        self._spec, self._device, self._is_sharded = spec, device, is_sharded
        self._budget = config.trainer.micro_batch_tokens
        self.objective, self.path = Objective(config), probe(spec)
        self._context_group = context_group(config.trainer)

    def __call__(self, micro_batch: MicroBatch, model: Any, routers: Routers) -> TargetLogprobs:
        if self.path.is_packed:
            multiple = aligned_tokens(self._spec.dtype)
            shard = ContextShard(micro_batch, self._context_group, self._device, multiple)
            routers.replay = shard.experts
            hidden = shard.before_targets(self._packed(model, micro_batch.tree, shard))
            return shard.join(self._logprobs(model, hidden, shard.labels))
        labels = labels_of(micro_batch, self._device)
        return self._logprobs(model, self._padded(model, micro_batch), labels)

    def _logprobs(self, model: Any, hidden: Tensor, labels: list[Tensor]) -> TargetLogprobs:
        if not self.path.chunks_logits:
            return self.objective.logprobs_from_logits(hidden, *labels)
        project = functools.partial(logits_of, model)
        return self.objective.logprobs_in_chunks(hidden, project, self._spec.vocab_size, labels)

    def _packed(self, model: Any, tree: PrefixTree, shard: ContextShard) -> Tensor:
        multimodal_inputs, vision = None, self._spec.vision
        if vision and (
            self._is_sharded or any(branch.prompt.images for branch, _ in tree.segments)
        ):
            multimodal_inputs = shard.multimodal_inputs(vision)
        return hidden_states(model, shard.tokens, shard.positions, shard.batch, multimodal_inputs)

    def _padded(self, model: Any, micro_batch: MicroBatch) -> Tensor:
        """Returns the hidden state before each target, or logits if the head cannot run apart."""
        branches, found = micro_batch.branches(), {}
        run = functools.partial(padded.forward, model, with_head=not self.path.chunks_logits)
        batches = padded.batches(
            [len(one.tokens) for one in branches], self._budget, self.path.pads
        )
        passes = torch.tensor(len(batches), device=self._device)
        if self._is_sharded:  # Each pass holds collectives, so every rank must make as many.
            dist.all_reduce(passes, dist.ReduceOp.MAX)
        for batch in batches:
            rows = run([to_device(branches[index].tokens, self._device) for index in batch])
            for index, row in zip(batch, rows, strict=True):
                found[index] = row[to_device(branches[index].target_positions, self._device)]
        spare = [run([passes.new_zeros(1)]).sum() for _ in range(len(batches), int(passes))]
        return torch.cat([found[index] for index in range(len(branches))]) + 0 * sum(spare)
