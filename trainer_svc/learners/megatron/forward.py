"""Runs one micro-batch through one rank's pipeline stage."""

import functools
import math
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from paceline.models.megatron.images import ImageFeatures
from paceline.models.megatron.layers import PackedParams
from paceline.models.spec import ModelSpec
from paceline.torch_utils.devices import to_device
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.context_shard import ContextShard, aligned_tokens
from trainer_svc.learners.logprobs import Objective, TargetLogprobs, VocabularyShard


def forward(
    model: Any,
    micro_batch: MicroBatch,
    objective: Objective,
    spec: ModelSpec,
    context_group: dist.ProcessGroup | None,
) -> Any:
    """Returns `TargetLogprobs` on the last stage, and else the hidden states for the next."""
    device, tp_size = next(model.parameters()).device, model.config.tensor_model_parallel_size
    rank = parallel_state.get_tensor_model_parallel_rank()
    # Sequence parallelism gives each rank an equal part of the tokens, so they may need padding.
    multiple = math.lcm(tp_size, aligned_tokens(spec.dtype))
    shard = ContextShard(micro_batch, context_group, device, multiple)
    tokens, each = shard.tokens, len(shard.tokens) // tp_size
    own = slice(rank * each, (rank + 1) * each)
    step = PackedParams(qkv_format="thd", batch=shard.batch, positions=shard.positions)
    step.replay = None if shard.experts is None else shard.experts[own]
    if spec.vision and any(prompt.images for prompt in micro_batch.parts):
        images = shard.multimodal_inputs(spec.vision)
        step.positions = step.positions + to_device(images.mrope_deltas, device)
        if model.pre_process:
            features = ImageFeatures.of(model.decoder.model, images, tokens)
            step.images = features.between(own.start, own.stop)

    def finish(*, hidden_states: Tensor, output_weight: Tensor | None, **_: Any) -> TargetLogprobs:
        head = model.output_layer.weight if output_weight is None else output_weight
        project, rows = functools.partial(F.linear, weight=head), None
        if tp_size > 1:
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
            rows = VocabularyShard(rank * len(head), spec.vocab_size, _stack_ranks)
        hidden = shard.before_targets(hidden_states[:, 0])
        return shard.join(
            objective.logprobs_in_chunks(hidden, project, len(head), shard.labels, rows)
        )

    return model(
        input_ids=tokens[None],
        position_ids=None,
        attention_mask=None,
        packed_seq_params=step,
        output_processor=finish,
    )


def _stack_ranks(tensor: Tensor) -> Tensor:
    # Every rank goes on to the same loss, so each takes its own part of the gradient, unsummed.
    return tensor_parallel.gather_from_sequence_parallel_region(tensor[None], False)
