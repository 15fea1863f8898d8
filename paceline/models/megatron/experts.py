"""Runs a layer's experts as grouped matrix products, with expert parallelism."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.inference.utils import InferenceMode
from megatron.core.tensor_parallel import all_to_all, reduce_from_tensor_model_parallel_region
from torch import Tensor, nn

from paceline.models.lora.experts import with_adapter
from paceline.torch_utils.devices import fused_on_gpu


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
        self._up = "gate_up_proj" if experts.has_gate else "up_proj"
        self._activation = experts._apply_gate if experts.has_gate else experts.act_fn
        self._is_transposed = experts.is_transposed

    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Takes [tokens, hidden], and the ids and weights of each token's experts."""
        if self._group.size() == 1:
            return _mix(hidden, ids, weights, self._compute)
        if not InferenceMode.is_active():
            return _mix(hidden, ids, weights, self._exchange)
        # An engine's ranks all have every token, so each adds the part of its own experts.
        is_own = ids // self._count == self._group.rank()
        ids = (ids % self._count).where(is_own, self._count)
        own = _mix(hidden, ids, weights * is_own, self._compute)
        return reduce_from_tensor_model_parallel_region(own, self._group)

    def _exchange(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Computes each row on the rank that has its expert."""
        group = self._group
        counts = _ends(ids // self._count, group.size()).diff(prepend=ids.new_zeros(1))
        sent, received = torch.stack([counts, all_to_all(group, counts)]).tolist()
        rows, ids = (all_to_all(group, one, received, sent) for one in (rows, ids % self._count))
        if len(rows):
            rows = _mix(rows, ids[:, None], rows.new_ones(len(rows), 1), self._compute)
        return all_to_all(group, rows, sent, received)

    def _compute(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Takes rows that are sorted by expert. Those past the last expert come back undefined."""
        ends = _ends(ids, self._count).int()

        def project(x: Tensor, name: str) -> Tensor:
            weight, bias = getattr(self, name), getattr(self, f"{name}_bias", None)
            out = F.grouped_mm(x, weight if self._is_transposed else weight.mT, offs=ends)
            x = with_adapter(self, name, out, x, ends)
            return x if bias is None else _add_bias(x, bias, ids)

        return project(_activate(project(rows, self._up), self._activation), "down_proj")


def _mix(
    hidden: Tensor, ids: Tensor, weights: Tensor, compute: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Gives `compute` a row for each choice, sorted by expert, and sums each token's results."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    rows = compute(_permute(hidden, order // ids.shape[1]), sorted_ids)
    return _unpermute(rows, order.argsort().view(ids.shape), weights)


def _ends(sorted_ids: Tensor, count: int) -> Tensor:
    return torch.searchsorted(sorted_ids, torch.arange(count, device=sorted_ids.device), right=True)


# These index float32 tensors, so that their gradients are summed in float32.
@fused_on_gpu
def _permute(hidden: Tensor, tokens: Tensor) -> Tensor:
    return hidden.float()[tokens].to(hidden.dtype)


@fused_on_gpu
def _unpermute(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    weights = weights[..., None]
    return (rows.float()[index].where(weights != 0, 0) * weights).sum(1).to(rows.dtype)


@fused_on_gpu
def _add_bias(rows: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    return (rows + bias.float()[ids.clamp(max=len(bias) - 1)]).to(rows.dtype)


@fused_on_gpu
def _activate(rows: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    return activation(rows)
