"""Runs one micro-batch through one rank's pipeline stage."""

from typing import Any

import numpy as np
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models.megatron.layers import PackedParams
from paceline.torch_utils.devices import to_device
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.logprobs import Objective, TargetLogprobs, VocabularyShard


def forward(model: Any, micro_batch: MicroBatch, objective: Objective, vocabulary: int) -> Any:
    """Returns `TargetLogprobs` on the last stage, and else the hidden states for the next."""
    device, tp_size = next(model.parameters()).device, model.config.tensor_model_parallel_size
    rank = parallel_state.get_tensor_model_parallel_rank()
    # Sequence parallelism gives each rank an equal part of the tokens, so they may need padding.
    tree, size = micro_batch.tree, len(micro_batch.tree.inputs)
    spare = -size % tp_size
    metadata = AttentionMetadata.of([*tree.paths, *np.arange(size, size + spare)[:, None]], device)
    replay = None
    if (experts := tree.experts()) is not None:
        padded = np.pad(experts, [(0, spare), (0, 0)], "edge")
        replay = to_device(np.split(padded, tp_size)[rank], device)

    def finish(*, hidden_states: Tensor, output_weight: Tensor | None, **_: Any) -> TargetLogprobs:
        head = model.output_layer.weight if output_weight is None else output_weight
        if tp_size == 1:
            return objective.logprobs_from_hidden(hidden_states[:, 0], head, micro_batch)
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
        shard = VocabularyShard(rank * len(head), vocabulary, _stack_ranks)
        return objective.logprobs_from_hidden(hidden[:, 0], head, micro_batch, shard)

    return model(
        input_ids=to_device(np.pad(tree.inputs, (0, spare)), device)[None],
        position_ids=None,
        attention_mask=None,
        packed_seq_params=PackedParams(
            qkv_format="thd", batch=metadata, positions=metadata.positions, replay=replay
        ),
        output_processor=finish,
    )


def _stack_ranks(tensor: Tensor) -> Tensor:
    # Every rank goes on to the same loss, so each takes its own part of the gradient, unsummed.
    return tensor_parallel.gather_from_sequence_parallel_region(tensor[None], False)
