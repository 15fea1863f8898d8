"""Builds a miniature of a model: the same architecture and depth, but narrow and random.

Each feature that only long sequences reach, such as a sliding window, is brought within a few
tokens, so that a short probe meets it too.
"""

import functools
import re
from typing import Any

import torch
import transformers

VOCABULARY = 128
THRESHOLD = 7
"""The length at which a miniature's windows end and its long-context features begin."""

_HEADS = 4
_LARGEST_TENSOR = 1 << 26
_KERNEL_LIMITS = {
    r"num_experts_per_tok|moe_topk|moe_k$|top_k_experts": 2,
    r"linear_(key_|value_)?head_dim|state_size$|mamba_d_state|mamba_head_dim": 8,
    r"^(mamba_)?chunk_size": 8,
    r"lora_rank$": 32,
    r"linear_num_(value_)?heads|index_n_heads": _HEADS,
    r"linear_num_key_heads|n_groups$": 2,
    r"softcap": 1,
}
"""Limits on sizes that only a CPU's kernels take."""
_LENGTHS = r"window(_size)?$|attention_chunk_size|index(er)?_top_?k|floor_scale|original_max_pos"


def limits(vocabulary: int, mlp: int, experts: int) -> dict[str, int]:
    """Returns the most that a setting may be, by a pattern of its name."""
    return {
        r"vocab(_size|$)": vocabulary,
        r"token_id$": vocabulary - 1,
        r"intermediate_size|ffn_dim|ffn_hidden|n_inner|d_ff$|block_ff_dim": mlp,
        r"^(num|num_local|n_routed|moe_num)_experts$": experts,
    }


def shrunken(config: Any, max_length: int, narrows: bool) -> Any:
    """Makes a config that of a miniature. Its hidden size is cut only if `narrows` is set."""
    # Sixteen experts are two for each of up to eight groups.
    for part in limit(config, limits(VOCABULARY, 32, 16) | _KERNEL_LIMITS, max_length):
        if narrows and hasattr(part, "hidden_size"):
            narrow(part, _HEADS, 2)
    return config


def limit(config: Any, most: dict[str, int], max_length: int = 0) -> list[Any]:
    """Applies `limits` to a config and to those inside it, and returns them all."""
    parts = []
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            parts += limit(value, most, max_length)
        elif (new := _limited(key, value, most, max_length)) != value:
            setattr(config, key, new)
    return [*parts, config]


def narrow(config: Any, most_heads: int, most_kv_heads: int) -> None:
    """Cuts the hidden size by dropping heads."""
    key = "num_attention_heads" if hasattr(config, "num_attention_heads") else "num_heads"
    if not (heads := getattr(config, key, None)):
        config.hidden_size = min(config.hidden_size, 64)
    elif heads > most_heads:  # Heads keep their size, on which rotary settings depend.
        config.hidden_size = most_heads * (config.hidden_size // heads)
        setattr(config, key, most_heads)
        if kv_heads := vars(config).get("num_key_value_heads"):  # Gemma 4 guards the attribute.
            fewer = kv_heads if most_kv_heads % kv_heads == 0 else most_kv_heads
            config.num_key_value_heads = most_heads if kv_heads == heads else fewer
    if hasattr(config, "mamba_d_head"):  # Its heads must make up the mixer's width.
        width = getattr(config, "mamba_d_ssm", None) or config.mamba_expand * config.hidden_size
        config.mamba_n_heads, config.mamba_d_head = most_heads, int(width) // most_heads


def _limited(key: str, value: Any, most: dict[str, int], max_length: int) -> Any:
    if isinstance(value, dict):
        return {k: _limited(str(k), v, most, max_length) for k, v in value.items()}
    if isinstance(value, list):
        return [_limited(key, item, most, max_length) for item in value]
    if not isinstance(value, int | float) or isinstance(value, bool):
        return value
    bounds = [bound for pattern, bound in most.items() if re.search(pattern, key)]
    if re.search(_LENGTHS, key) and value < max_length:
        bounds.append(THRESHOLD)
    return type(value)(min([value, *bounds]))


def random_tensor(shape: torch.Size, rng: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, generator=rng) * (0.5 if len(shape) < 2 else shape[-1] ** -0.5)


@torch.no_grad()
def randomize(model: Any, rng: torch.Generator) -> None:
    """Gives a model random weights. Layers share theirs, so depth costs no memory."""

    @functools.cache
    def random(name: str, shape: torch.Size) -> torch.Tensor:
        if shape.numel() > _LARGEST_TENSOR:
            raise ValueError(f"{name} is still too large")
        return random_tensor(shape, rng)

    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            parameter.data = random(re.sub(r"\d+", "", name), parameter.shape)
