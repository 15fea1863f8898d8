"""Spreads a layer's experts over ranks: expert parallelism."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.inference.utils import InferenceMode
from megatron.core.tensor_parallel import all_to_all, reduce_from_tensor_model_parallel_region
from torch import Tensor, nn

from paceline.kernels.experts import group_ends, mix, run_experts


class Experts(nn.Module):
    """Holds this rank's part of Transformers' stacked experts, under the same names.

    The host reads nothing, but for the sizes of the exchange when training with expert parallelism.
    """

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self._group = parallel_state.get_expert_model_parallel_group()
        for name, stacked in experts.named_parameters():
            self._count = len(stacked) // self._group.size()
            self.register_parameter(name, nn.Parameter(stacked[: self._count]))
        for name in "is_transposed", "has_gate", "_apply_gate" if experts.has_gate else "act_fn":
            setattr(self, name, getattr(experts, name))

    @torch.compiler.disable  # Its parts are compiled apart, once for all layers.
    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Takes [tokens, hidden], and the ids and weights of each token's experts."""
        if self._group.size() == 1:
            return run_experts(self, hidden, ids, weights)
        if not InferenceMode.is_active():
            return mix(hidden, ids, weights, self._exchange)
        # An engine's ranks all have every token, so each adds the part of its own experts.
        is_own = ids // self._count == self._group.rank()
        ids = (ids % self._count).where(is_own, self._count)
        own = run_experts(self, hidden, ids, weights * is_own)
        return reduce_from_tensor_model_parallel_region(own, self._group)

    def _exchange(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Computes each row on the rank that has its expert."""
        group = self._group
        counts = group_ends(ids // self._count, group.size()).diff(prepend=ids.new_zeros(1))
        sent, received = torch.stack([counts, all_to_all(group, counts)]).tolist()
        rows, ids = (all_to_all(group, one, received, sent) for one in (rows, ids % self._count))
        if len(rows):
            rows = run_experts(self, rows, ids[:, None], rows.new_ones(len(rows), 1))
        return all_to_all(group, rows, sent, received)
