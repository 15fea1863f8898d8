"""Applies adapters beside the frozen weights of Transformers' layers. Nothing is merged.

Learners and engines share these layers, so both compute the same. peft's own would copy each input
to float32, and could join no projections.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.kernels.experts import run_experts
from paceline.models.lora.layout import OF_EXPERTS, AdapterLayout, is_adapter


class Adapter(nn.Module):
    """Holds two factors. Mixed into a linear layer, it adds their product to the layer's."""

    lora_A: Any
    lora_B: Any
    scale: float

    def set_factors(self, a: Tensor, b: Tensor, scale: float) -> None:
        self.lora_A, self.lora_B, self.scale = _as_in_peft(a), _as_in_peft(b), scale

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        return self.lora_A.default.weight, self.lora_B.default.weight

    def reduced(self, x: Tensor) -> Tensor:
        """Returns [..., rank]: all of the adapter but its second factor."""
        reduced = F.linear(x, self.factors[0])
        return reduced if self.scale == 1 else reduced * self.scale

    def delta(self, x: Tensor) -> Tensor:
        return F.linear(self.reduced(x), self.factors[1])

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.delta(x)


class LoraLinear(Adapter, nn.Linear):
    """Is a plain linear layer with an adapter."""

    def forward(self, x: Tensor) -> Tensor:
        return add_linear(self.delta(x), x, self.weight, self.bias)


class _ExpertAdapter(Adapter):
    """Holds a pair of factors for each expert. `run_experts` finds it by its name, and calls it."""

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        """Takes rows that are sorted by expert, and where each expert's rows end."""
        a, b = self.factors
        reduced = F.grouped_mm(x, a.mT, offs=ends)
        return F.grouped_mm(reduced if self.scale == 1 else reduced * self.scale, b.mT, offs=ends)


class _LoraExperts(nn.Module):
    """Is mixed into a class of Transformers' experts, whose own `forward` knows no adapter."""

    @torch.compiler.disable  # Its parts are compiled apart, once for all layers.
    def forward(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return run_experts(self, hidden, ids, weights)


def add_linear(delta: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Adds a linear layer's output to `delta`, within the matrix product.

    So the sum is rounded once. An output that was already rounded would swallow a small `delta`.
    """
    rows = torch.addmm(delta.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1]), weight.T)
    return (rows if bias is None else rows + bias).view(delta.shape)


def add_adapters(model: Any, layout: AdapterLayout, *, scale: float = 1) -> dict[str, Tensor]:
    """Freezes a model and gives it adapters of zeros, shaped for the shards that it holds.

    Returns their factors by name. A target that the model lacks is on another pipeline stage.
    """
    model.requires_grad_(False)
    modules = dict(model.named_modules())
    for target in layout.targets:
        path, _, attribute = target.weight.rpartition(".")
        if (weight := getattr(modules.get(path), attribute, None)) is None:
            continue
        *stack, outputs, inputs = (weight.mT if target.is_transposed else weight).shape
        a = weight.new_zeros(*stack, layout.rank, inputs)
        b = weight.new_zeros(*stack, outputs, layout.rank)
        layer = modules[path]
        if target.experts:
            layer.add_module(attribute + OF_EXPERTS, adapter := _ExpertAdapter())
            adapter.set_factors(a, b, scale)
            if hasattr(layer, "config") and not isinstance(layer, _LoraExperts):  # Not Megatron's.
                layer.__class__ = _mixed(_LoraExperts, layer.__class__)
        else:
            layer.__class__ = _with_adapter(type(layer))
            layer.set_factors(a, b, scale)
    return {name: factor for name, factor in model.named_parameters() if is_adapter(name)}


def _with_adapter(kind: Any) -> Any:
    """Returns the class of an adapted layer. One with `applies_adapter` keeps its `forward`."""
    if kind is nn.Linear:
        return LoraLinear
    return _mixed(kind, Adapter) if hasattr(kind, "applies_adapter") else _mixed(Adapter, kind)


@functools.cache
def _mixed(first: Any, second: Any) -> Any:
    """Returns a subclass of both. With one class for all layers, they are compiled only once."""
    return type(first.__name__ + second.__name__, (first, second), {})


def _as_in_peft(factor: Tensor) -> nn.Module:
    holder = nn.Module()
    holder.default = nn.Module()
    holder.default.weight = nn.Parameter(factor)
    return holder
