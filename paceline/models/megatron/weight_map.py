"""Where one rank's Megatron parameters lie in Transformers' tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.dims import ModelDims
from paceline.models.moe import has_routers, unfused_names
from paceline.models.saving import Read

_WHOLE = {
    "input_layernorm.weight": "input_layernorm.weight",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.router.weight": "mlp.gate.weight",
    # TransformerEngine folds two norms into the layers that follow them.
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
}
_BY_COLUMNS = {
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
}
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?linear_fc([12])\.weight(\d*)")


@dataclass(frozen=True)
class Piece:
    """`view(parameter)` holds the numbers of `tensor[where]`, in the same order."""

    tensor: str
    """Transformers' name."""
    where: tuple[int | slice, ...] = ()
    view: Callable[[Tensor], Tensor] = lambda parameter: parameter

    def load(self, parameter: Tensor, tensor: Tensor) -> None:
        own = self.view(parameter)
        own.copy_(tensor[self.where].reshape(own.shape))

    def store(self, parameter: Tensor, tensor: Tensor) -> None:
        tensor[self.where] = self.view(parameter).reshape(tensor[self.where].shape)

    def read(self, parameter: Tensor, read: Read) -> None:
        try:
            tensor = read(self.tensor)
        except PacelineError:
            if not (self.where and isinstance(expert := self.where[0], int)):
                raise
            parameter.copy_(torch.cat([read(name) for name in unfused_names(self.tensor, expert)]))
        else:
            self.load(parameter, tensor)


@dataclass(frozen=True)
class Split:
    """A rank's part of the model."""

    tensor_rank: int = 0
    tensor_size: int = 1
    first_layer: int = 0
    first_expert: int = 0

    def of(self, count: int) -> slice:
        each = count // self.tensor_size
        return slice(self.tensor_rank * each, (self.tensor_rank + 1) * each)


def padded_vocabulary(size: int, tensor_size: int) -> int:
    unit = 128 * tensor_size if tensor_size > 1 else 1
    return -(-size // unit) * unit


def pieces(name: str, shape: ModelDims, split: Split) -> list[Piece]:
    """Of the parameter `name`. Rows that pad the vocabulary belong to none."""
    if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
        prefix = f"model.layers.{split.first_layer + int(layer[1])}."
        return _in_a_layer(layer[2], prefix, shape, split)
    if name == "decoder.final_layernorm.weight":
        return [Piece("model.norm.weight")]
    is_head = name == "output_layer.weight" and not shape.is_tied
    own = split.of(padded_vocabulary(shape.vocabulary, split.tensor_size))
    real = len(range(shape.vocabulary)[own])
    hf_name = "lm_head.weight" if is_head else "model.embed_tokens.weight"
    return [Piece(hf_name, (own,), lambda parameter: parameter[:real])]


def _in_a_layer(name: str, prefix: str, shape: ModelDims, split: Split) -> list[Piece]:
    if name in _WHOLE:
        return [Piece(prefix + _WHOLE[name])]
    if name in _BY_COLUMNS:
        width = shape.ffn if "mlp" in name else shape.heads * shape.head_size
        return [Piece(prefix + _BY_COLUMNS[name], (slice(None), split.of(width)))]
    if expert := _EXPERT.fullmatch(name):
        kind = "gate_up_proj" if expert[2] == "1" else "down_proj"
        index = split.first_expert + int(expert[1] or expert[3])
        return [Piece(f"{prefix}mlp.experts.{kind}", (index,))]
    if name == "mlp.linear_fc1.weight":  # Each rank has its gate rows, and then its up rows.
        size = shape.ffn // split.tensor_size
        names, sizes, groups = ["mlp.gate_proj", "mlp.up_proj"], [size, size], 1
    else:  # For each KV head: the rows of its query heads, then its key's, then its value's.
        names = [f"self_attn.{part}_proj" for part in "qkv"]
        sizes = [shape.head_size * n for n in (shape.heads // shape.kv_heads, 1, 1)]
        groups = shape.kv_heads // split.tensor_size

    def piece(index: int) -> Piece:
        return Piece(
            f"{prefix}{names[index]}.{name.rpartition('.')[2]}",
            (split.of(sizes[index] * groups * split.tensor_size),),
            lambda parameter: parameter.unflatten(0, (groups, -1)).split(sizes, 1)[index],
        )

    return [piece(index) for index in range(len(names))]


def why_unsupported(hf: Any) -> str | None:
    """What the mapping lacks for this Transformers config, if anything."""
    if hf.model_type not in ("llama", "qwen2", "qwen3", "qwen3_moe"):
        return f"the {hf.model_type} architecture"
    rope = hf.rope_parameters["rope_type"]
    lacking = {
        "biased projections": getattr(hf, "attention_bias", False)
        or getattr(hf, "mlp_bias", False),
        "sliding windows": getattr(hf, "sliding_window", None),
        "dense layers among sparse ones": hf.model_type == "qwen3_moe" and not has_routers(hf),
        f"the {hf.hidden_act} activation": hf.hidden_act != "silu",
        f"{rope} RoPE": rope in ("dynamic", "longrope"),
    }
    return next((feature for feature, used in lacking.items() if used), None)
