"""Runs one micro-batch through one rank's pipeline stage."""

from typing import Any

import numpy as np
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models.megatron.images import ImageFeatures
from paceline.models.megatron.layers import PackedParams
from paceline.models.spec import ModelSpec
from paceline.torch_utils.devices import to_device
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.logprobs import Objective, TargetLogprobs, VocabularyShard


def forward(model: Any, micro_batch: MicroBatch, objective: Objective, spec: ModelSpec) -> Any:
    """Returns `TargetLogprobs` on the last stage, and else the hidden states for the next."""
    device, tp_size = next(model.parameters()).device, model.config.tensor_model_parallel_size
    rank = parallel_state.get_tensor_model_parallel_rank()
    # Sequence parallelism gives each rank an equal part of the tokens, so they may need padding.
    tree, size = micro_batch.tree, len(micro_batch.tree.inputs)
    spare = -size % tp_size
    metadata = AttentionMetadata.of([*tree.paths, *np.arange(size, size + spare)[:, None]], device)
    tokens, each = to_device(np.pad(tree.inputs, (0, spare)), device), (size + spare) // tp_size
    own = slice(rank * each, (rank + 1) * each)
    step = PackedParams(qkv_format="thd", batch=metadata, positions=metadata.positions)
    if (experts := tree.experts()) is not None:
        step.replay = to_device(np.pad(experts, [(0, spare), (0, 0)], "edge")[own], device)
    if spec.vision and any(prompt.images for prompt in micro_batch.parts):
        segments = [(b.prompt.tokens, b.prompt.images, n, len(b.tokens)) for b, n in tree.segments]
        images = spec.vision.multimodal_inputs([*segments, ((), (), 0, spare)])
        step.positions = step.positions + to_device(images.mrope_deltas, device)
        if model.pre_process:
            features = ImageFeatures.of(model.decoder.model, images, tokens)
            step.images = features.between(own.start, own.stop)

    def finish(*, hidden_states: Tensor, output_weight: Tensor | None, **_: Any) -> TargetLogprobs:
        head = model.output_layer.weight if output_weight is None else output_weight
        if tp_size == 1:
            return objective.logprobs_from_hidden(hidden_states[:, 0], head, micro_batch)
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
        shard = VocabularyShard(rank * len(head), spec.vocab_size, _stack_ranks)
        return objective.logprobs_from_hidden(hidden[:, 0], head, micro_batch, shard)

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
