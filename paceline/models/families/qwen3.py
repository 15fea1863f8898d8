"""Dense Qwen3, which is Llama with norms on the queries and keys."""

from typing import Any

from paceline.models.families.base import Weight
from paceline.models.families.llama import Llama


class Qwen3(Llama):
    model_types = ("qwen3",)
    megatron_weights = Llama.megatron_weights | {
        "self_attention.q_layernorm.weight": Weight("replicated", "self_attn.q_norm.weight"),
        "self_attention.k_layernorm.weight": Weight("replicated", "self_attn.k_norm.weight"),
    }

    def megatron_config(self, config: Any) -> dict[str, Any]:
        return super().megatron_config(config) | {"qk_layernorm": True}
