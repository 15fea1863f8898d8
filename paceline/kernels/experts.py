"""Runs a layer's stacked experts as grouped matrix products. The host reads nothing."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.torch_utils.devices import fused_on_gpu


def run_experts(experts: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Takes Transformers' experts, [tokens, hidden], and the ids and weights of each token's."""
    return mix(hidden, ids, weights, functools.partial(_compute_sorted, experts))


def mix(
    hidden: Tensor, ids: Tensor, weights: Tensor, compute: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Gives `compute` a row for each choice, sorted by expert, and sums each token's results."""
    sorted_ids, order = ids.flatten().short().sort(stable=True)  # A radix sort of fewer bits.
    places = _inverse(order).view(ids.shape)
    rows = compute(_Permute.apply(hidden, order, places), sorted_ids.long())
    return _Unpermute.apply(rows, weights, order, places)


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
    def forward(ctx: Any, hidden: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return _spread(hidden, order, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _weighted_sum(grad, ctx.places, grad.new_ones(ctx.places.shape)), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows.detach(), weights.detach(), order, places)
        return _weighted_sum(rows.detach(), places, weights.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_weighted_sum_gradients(grad.contiguous(), *ctx.saved_tensors), None, None


@fused_on_gpu
def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))


@fused_on_gpu
def _spread(hidden: Tensor, order: Tensor, places: Tensor) -> Tensor:
    return hidden[order // places.shape[1]]


@fused_on_gpu
def _weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    weights = weights[..., None].float()
    return (rows[places].where(weights != 0, 0) * weights).sum(1).to(rows.dtype)


@fused_on_gpu
def _weighted_sum_gradients(
    grad: Tensor, rows: Tensor, weights: Tensor, order: Tensor, places: Tensor
) -> tuple[Tensor, Tensor]:
    of_rows = grad[order // places.shape[1]] * weights.flatten()[order, None].float()
    of_weights = (rows[places] * grad[:, None].float()).sum(2)
    return of_rows.to(rows.dtype), of_weights.to(weights.dtype)


@fused_on_gpu
def _add_bias(rows: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    # The bias is indexed in float32, so that its gradient is summed in float32.
    return (rows + bias.float()[ids.clamp(max=len(bias) - 1)]).to(rows.dtype)


@fused_on_gpu
def _activate(rows: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    return activation(rows)
