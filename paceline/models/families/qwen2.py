"""Qwen2 and Qwen2.5, which are Llama with biases on the queries, keys and values."""

from typing import Any

from paceline.models.families.base import Weight
from paceline.models.families.llama import Llama


class Qwen2(Llama):
    model_types = ("qwen2",)
    megatron_weights = Llama.megatron_weights | {
        "self_attention.linear_qkv.bias": Weight("qkv", "self_attn.{}_proj.bias"),
    }

    def megatron_config(self, config: Any) -> dict[str, Any]:
        return super().megatron_config(config) | {"add_qkv_bias": True}
