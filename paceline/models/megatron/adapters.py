"""Gives one rank's part of a Megatron model its shards of the adapters."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from paceline.models.lora.layers import Adapter, add_adapters
from paceline.models.lora.layout import A, AdapterLayout, B
from paceline.models.megatron.stage import Stage, describe_parameter
from paceline.models.spec import ModelSpec

_PARTS = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


def add_sharded_adapters(
    model: Any, spec: ModelSpec, layout: AdapterLayout, *, scale: float = 1
) -> dict[str, str]:
    """Freezes a model and adds adapters of zeros. Returns their Transformers names, by their own.

    A factor is split along the axis that it shares with its weight's shard, and is else whole.
    """
    model.requires_grad_(False)
    if isinstance(model.decoder, Stage):
        factors = add_adapters(model.decoder.model, layout, scale=scale)
    else:
        factors = {}
        for layer in model.decoder.layers:
            factors |= _adapt_own_layer(layer, spec, layout, scale)
    shapes = layout.shapes
    for name, factor in factors.items():
        describe_parameter(name, factor, shapes[name], model.config)
    names = {id(factor): name for name, factor in factors.items()}
    return {own: names[id(one)] for own, one in model.named_parameters() if id(one) in names}


def _adapt_own_layer(
    layer: Any, spec: ModelSpec, layout: AdapterLayout, scale: float
) -> dict[str, Tensor]:
    """Adapts one of Megatron's own layers, in which a matrix may hold several projections."""
    targets, factors = {target.weight: target for target in layout.targets}, {}
    tp_size = parallel_state.get_tensor_model_parallel_world_size()
    for key, (sharding, name) in spec.family.megatron_weights.items():
        if sharding == "replicated" or key.endswith(".bias"):
            continue
        linear = layer.get_submodule(key.removesuffix(".weight"))
        prefix = f"model.layers.{layer.layer_number - 1}."
        linear.adapters = nn.ModuleDict()
        for part in _PARTS.get(sharding, ["whole"]):
            if target := targets.get(prefix + name.format(part)):
                outputs = target.outputs // tp_size if sharding in _PARTS else target.outputs
                a = linear.weight.new_zeros(layout.rank, linear.weight.shape[1])
                linear.adapters[part] = adapter = Adapter()
                adapter.set_factors(a, linear.weight.new_zeros(outputs, layout.rank), scale)
                factors[target.layer + A], factors[target.layer + B] = adapter.factors
        if linear.adapters and sharding in _PARTS:
            widths, groups = _columns(sharding, spec, tp_size)
            linear.register_forward_hook(functools.partial(_after_columns, widths, groups))
        elif linear.adapters:
            linear.register_forward_hook(_after_rows)
    return factors


def _columns(sharding: str, spec: ModelSpec, tp_size: int) -> tuple[dict[str, int], int]:
    """Returns each projection's width within a group of a fused output, and the groups' number."""
    dims = spec.dims
    if sharding == "gate_up":
        return dict.fromkeys(_PARTS[sharding], dims.ffn // tp_size), 1
    queries = dims.head_size * (dims.heads // dims.kv_heads)
    return {"q": queries, "k": dims.head_size, "v": dims.head_size}, dims.kv_heads // tp_size


def _after_columns(
    widths: dict[str, int], groups: int, linear: Any, inputs: Any, outputs: Any
) -> Any:
    (out, bias), adapters = outputs, linear.adapters
    reduced = torch.cat([adapter.reduced(inputs[0]) for adapter in adapters.values()], -1)
    if linear.sequence_parallel:
        reduced = tensor_parallel.gather_from_sequence_parallel_region(reduced)
    own = dict(zip(adapters, reduced.chunk(len(adapters), -1), strict=True))
    deltas = [
        F.linear(own[part], adapters[part].factors[1]).unflatten(-1, (groups, width))
        if part in own
        else out.new_zeros(()).expand(*out.shape[:-1], groups, width)
        for part, width in widths.items()
    ]
    return out + torch.cat(deltas, -1).flatten(-2), bias


def _after_rows(linear: Any, inputs: Any, outputs: Any) -> Any:
    (out, bias), adapter = outputs, linear.adapters["whole"]
    if linear.sequence_parallel:
        total = tensor_parallel.reduce_scatter_to_sequence_parallel_region
    else:
        total = tensor_parallel.reduce_from_tensor_model_parallel_region
    return out + F.linear(total(adapter.reduced(inputs[0])), adapter.factors[1]), bias
