"""Qwen3.5 and Qwen3-Next, which mix Gated DeltaNet with attention."""

from typing import Any

from paceline.models.families.base import HEADS, ModelFamily

_HEADS = (*HEADS, "linear_num_key_heads", "linear_num_value_heads")


class Qwen35(ModelFamily):
    model_types: tuple[str, ...] = ("qwen3_5", "qwen3_5_text", "qwen3_next")
    tensor_parallel_sizes: tuple[str, ...] = (*_HEADS, "intermediate_size")

    def joined_tensors(self, config: Any) -> dict[str, list[int]]:
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        convolved = [keys, keys, config.linear_num_value_heads * config.linear_value_head_dim]
        return {".conv1d.": convolved, ".in_proj_qkv.": convolved}


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    tensor_parallel_sizes = _HEADS
