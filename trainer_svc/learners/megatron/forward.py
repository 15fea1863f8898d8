"""One pack through one rank's stage of the model."""

from typing import Any

import numpy as np
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models.megatron.layers import Packed
from paceline.torch_utils.devices import to_device
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.logprobs import Objective, VocabularyShard


def forward(model: Any, micro_batch: MicroBatch, objective: Objective, vocabulary: int) -> Tensor:
    """The picks on a last stage, and else the hidden states for the next."""
    device, ranks = next(model.parameters()).device, model.config.tensor_model_parallel_size
    rank = parallel_state.get_tensor_model_parallel_rank()
    # Between layers each rank holds an equal run of the tokens, so spare ones may be needed.
    tree, size = micro_batch.tree, len(micro_batch.tree.inputs)
    spare = -size % ranks
    layout = AttentionMetadata.of([*tree.paths, *np.arange(size, size + spare)[:, None]], device)
    replay = None
    if (experts := tree.experts()) is not None:
        padded = np.pad(experts, [(0, spare), (0, 0)], "edge")
        replay = to_device(np.split(padded, ranks)[rank], device)

    def picks(*, hidden_states: Tensor, output_weight: Tensor | None, **_: Any) -> Tensor:
        head = model.output_layer.weight if output_weight is None else output_weight
        if ranks == 1:
            return objective.picks_from_hidden(hidden_states[:, 0], head, micro_batch)
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden_states)
        shard = VocabularyShard(rank * len(head), vocabulary, _stack_ranks)
        return objective.picks_from_hidden(hidden[:, 0], head, micro_batch, shard)

    return model(
        input_ids=to_device(np.pad(tree.inputs, (0, spare)), device)[None],
        position_ids=None,
        attention_mask=None,
        packed_seq_params=Packed(qkv_format="thd", layout=layout, replay=replay),
        output_processor=picks,
    )


def _stack_ranks(tensor: Tensor) -> Tensor:
    # Every rank goes on to the same loss, so each takes its own part of the gradient, unsummed.
    return tensor_parallel.gather_from_sequence_parallel_region(tensor[None], False)
