"""Runs Transformers' stacked experts with an adapter beside each expert's weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.models.lora.layout import OF_EXPERTS


def with_adapter(experts: Any, name: str, product: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """Adds any adapter on the weight `name` to its `product` with rows that are sorted by expert."""
    if (adapter := getattr(experts, name + OF_EXPERTS, None)) is None:
        return product
    a, b = adapter.factors
    reduced = F.grouped_mm(rows, a.mT, offs=ends)
    reduced = reduced if adapter.scale == 1 else reduced * adapter.scale
    return product + F.grouped_mm(reduced, b.mT, offs=ends)


class LoraExperts(nn.Module):
    """Is mixed into a class of stacked experts, whose own `forward` knows no adapter."""

    @torch.compiler.disable  # Compiled code would be specialised for each layer.
    def forward(self: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Takes [tokens, hidden], and the ids and weights of each token's experts."""
        sorted_ids, order = ids.flatten().sort(stable=True)
        every = torch.arange(len(self.down_proj), device=ids.device)
        ends = torch.searchsorted(sorted_ids, every, right=True, out_int32=True)

        def project(x: Tensor, name: str) -> Tensor:
            weight, bias = getattr(self, name), getattr(self, f"{name}_bias", None)
            product = F.grouped_mm(x, weight if self.is_transposed else weight.mT, offs=ends)
            product = with_adapter(self, name, product, x, ends)
            return product if bias is None else product + bias[sorted_ids]

        rows = hidden[order // ids.shape[1]]
        if self.has_gate:
            rows = self._apply_gate(project(rows, "gate_up_proj"))
        else:
            rows = self.act_fn(project(rows, "up_proj"))
        rows = project(rows, "down_proj")[order.argsort().view(ids.shape)]
        return (rows * weights[..., None]).sum(1).to(hidden.dtype)
