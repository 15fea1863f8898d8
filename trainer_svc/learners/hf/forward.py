"""Runs a Transformers model on a micro-batch: packed if it passed the probe, or else padded."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.config import Config
from paceline.kernels.varlen_attention import AttentionMetadata, gather
from paceline.models import padded
from paceline.models.head import logits_of
from paceline.models.packed.forward import hidden_states
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec
from paceline.torch_utils.devices import to_device
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.logprobs import Objective, TargetLogprobs


class Forward:
    """Computes the logprobs of a micro-batch's targets."""

    def __init__(
        self, config: Config, spec: ModelSpec, device: torch.device, is_sharded: bool
    ) -> None:
        self._spec, self._device, self._is_sharded = spec, device, is_sharded
        self._budget = config.trainer.micro_batch_tokens
        self.objective, self.path = Objective(config), probe(spec)

    def __call__(self, micro_batch: MicroBatch, model: Any) -> TargetLogprobs:
        run = self._packed if self.path.is_packed else self._padded
        hidden = run(model, micro_batch)
        if self.path.chunks_logits:
            project, width = functools.partial(logits_of, model), self._spec.vocab_size
            return self.objective.logprobs_in_chunks(hidden, project, width, micro_batch)
        labels = self.objective.labels(micro_batch, self._device)
        return self.objective.logprobs_from_logits(hidden, *labels)

    def _packed(self, model: Any, micro_batch: MicroBatch) -> Tensor:
        """Returns the hidden state before each target."""
        tree = micro_batch.tree
        metadata = AttentionMetadata.of(tree.paths, self._device)
        multimodal_inputs, vision = None, self._spec.vision
        if vision and (
            self._is_sharded or any(branch.prompt.images for branch, _ in tree.segments)
        ):
            multimodal_inputs = vision.multimodal_inputs([
                (branch.prompt.tokens, branch.prompt.images, shared, len(branch.tokens))
                for branch, shared in tree.segments
            ])  # fmt: skip
        inputs = to_device(tree.inputs, self._device)
        hidden = hidden_states(model, inputs, metadata.positions, metadata, multimodal_inputs)
        return gather(hidden, to_device(tree.logit_indices, self._device))

    def _padded(self, model: Any, micro_batch: MicroBatch) -> Tensor:
        """Returns the same as `_packed`, or the logits if the model's head cannot run apart."""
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
