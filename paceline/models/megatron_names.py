"""Maps Megatron-Core's parameters to Transformers' and back. Imports no Megatron."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_RENAMED = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
}
_IN_A_LAYER = {
    "input_layernorm": ["input_layernorm"],
    "self_attention.linear_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.q_layernorm": ["self_attn.q_norm"],
    "self_attention.k_layernorm": ["self_attn.k_norm"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    "pre_mlp_layernorm": ["post_attention_layernorm"],
    "mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2": ["mlp.down_proj"],
}


def why_unsupported(hf: Any) -> str | None:
    """What the mapping lacks for this Transformers config, if anything."""
    if hf.model_type not in ("llama", "qwen2", "qwen3"):
        return f"the {hf.model_type} architecture"
    rope = hf.rope_parameters["rope_type"]
    lacking = {
        "biased projections": getattr(hf, "attention_bias", False)
        or getattr(hf, "mlp_bias", False),
        "sliding windows": "sliding_attention" in (getattr(hf, "layer_types", None) or ()),
        f"the {hf.hidden_act} activation": hf.hidden_act != "silu",
        f"{rope} RoPE": rope in ("dynamic", "longrope"),
    }
    return next((feature for feature, used in lacking.items() if used), None)


def head_size(hf: Any) -> int:
    return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads


def to_hf(hf: Any, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The Transformers tensors that Megatron's tensor `name` holds."""
    if "linear_qkv" in name:
        # For each KV head: the rows of its query heads, then its key's, then its value's.
        size, groups = head_size(hf), tensor.unflatten(0, (hf.num_key_value_heads, -1))
        parts = [p.flatten(0, 1) for p in groups.split([groups.shape[1] - 2 * size, size, size], 1)]
    else:
        parts = list(tensor.chunk(len(_hf_names(name))))
    return zip(_hf_names(name), parts, strict=True)


def from_hf(hf: Any, name: str, read: Callable[[str], Tensor]) -> Tensor:
    """Megatron's tensor `name`, from Transformers tensors that `read` gives by name."""
    parts = [read(hf_name) for hf_name in _hf_names(name)]
    if "linear_qkv" in name:
        groups = [part.unflatten(0, (hf.num_key_value_heads, -1)) for part in parts]
        return torch.cat(groups, 1).flatten(0, 1)
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _hf_names(name: str) -> list[str]:
    module, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module):
        return [f"model.layers.{layer[1]}.{part}.{kind}" for part in _IN_A_LAYER[layer[2]]]
    return [f"{_RENAMED[module]}.{kind}"]
