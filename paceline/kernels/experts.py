"""Runs a layer's stacked experts as grouped matrix products. The host reads nothing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config.schema import GROUPED_ALIGNMENT
from paceline.torch_utils.compiling import fused_on_gpu


def can_run(experts: Any) -> bool:
    """Returns whether a module is stacked experts, of a kind and size that `run_experts` takes."""
    if not hasattr(experts, "has_gate") or getattr(experts, "has_post_expert_norm", False):
        return False
    return all(size % GROUPED_ALIGNMENT == 0 for size in experts.down_proj.shape[1:])


def run_experts(experts: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Takes Transformers' experts, [tokens, hidden], and the ids and weights of each token's."""
    return mix(hidden, ids, weights, functools.partial(_compute_sorted, experts))


def mix(
    hidden: Tensor, ids: Tensor, weights: Tensor, compute: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Gives `compute` a row for each choice, sorted by expert, and sums each token's results."""
    sorted_ids, order = ids.flatten().short().sort(stable=True)  # A radix sort of fewer bits.
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    places, tokens = places.view(ids.shape), order // ids.shape[1]
    rows = compute(_Permute.apply(hidden, tokens, places), sorted_ids.long())
    return _Unpermute.apply(rows, weights, order, tokens, places)


def _compute_sorted(experts: Any, rows: Tensor, ids: Tensor) -> Tensor:
    """Takes rows that are sorted by expert. Those past the last expert come back undefined."""
    ends = group_ends(ids, len(experts.down_proj))

    def project(x: Tensor, name: str) -> Tensor:
        weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias", None)
        out = F.grouped_mm(x, weight if experts.is_transposed else weight.mT, offs=ends)
        x = out + lora(x, ends) if (lora := getattr(experts, f"{name}_adapter", None)) else out
        return x if bias is None else _add_bias(x, bias, ids)

    if experts.has_gate:
        rows = _activate(project(rows, "gate_up_proj"), experts._apply_gate)
    else:
        rows = _activate(project(rows, "up_proj"), experts.act_fn)
    return project(rows, "down_proj")


def group_ends(sorted_ids: Tensor, count: int) -> Tensor:
    ids = torch.arange(count, device=sorted_ids.device)
    return torch.searchsorted(sorted_ids, ids, right=True, out_int32=True)


# Autograd would scatter these two gradients with atomic additions. A permutation's can be gathered.
class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return hidden.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _weighted_sum(grad, ctx.places, grad.new_ones(ctx.places.shape)), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, *indices: Tensor) -> Tensor:
        ctx.save_for_backward(rows.detach(), weights.detach(), *indices)
        return _weighted_sum(rows.detach(), indices[-1], weights.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_weighted_sum_gradients(grad.contiguous(), *ctx.saved_tensors), None, None, None


@fused_on_gpu
def _weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    # Compiled, this loop is one elementwise kernel, which is much faster than a short reduction.
    choices = zip(places.unbind(1), weights[..., None].float().unbind(1), strict=True)
    first, *rest = (rows[own].where(weight != 0, 0) * weight for own, weight in choices)
    return sum(rest, first).to(rows.dtype)


@fused_on_gpu
def _weighted_sum_gradients(
    grad: Tensor, rows: Tensor, weights: Tensor, order: Tensor, tokens: Tensor, places: Tensor
) -> tuple[Tensor, Tensor]:
    of_rows = grad[tokens] * weights.flatten()[order, None].float()
    of_weights = (rows[places] * grad[:, None].float()).sum(2)
    return of_rows.to(rows.dtype), of_weights.to(weights.dtype)


@fused_on_gpu
def _add_bias(rows: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    # The bias is indexed in float32, so that its gradient is summed in float32.
    return (rows + bias.float()[ids.clamp(max=len(bias) - 1)]).to(rows.dtype)


@fused_on_gpu
def _activate(rows: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    return activation(rows)
