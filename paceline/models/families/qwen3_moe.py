"""Qwen3-MoE, which is Qwen3 with a mixture of experts in place of each MLP."""

from typing import Any

from paceline.models.families.base import Weight
from paceline.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    model_types = ("qwen3_moe",)
    fuses_experts = True
    vllm_loads_in_place = False  # Its kernels keep experts in layouts of their own.
    vllm_router_module = "qwen3_moe"
    megatron_weights = Qwen3.megatron_weights | {
        "mlp.router.weight": Weight("replicated", "mlp.gate.weight"),
        "mlp.experts.linear_fc1.weight": Weight("expert", "mlp.experts.gate_up_proj"),
        "mlp.experts.linear_fc2.weight": Weight("expert", "mlp.experts.down_proj"),
    }

    def megatron_config(self, config: Any) -> dict[str, Any]:
        return super().megatron_config(config) | {"moe_router_pre_softmax": True}

    def megatron_lacks(self, config: Any) -> str | None:
        mixed = None if self.supports_router_replay(config) else "dense layers among sparse ones"
        return super().megatron_lacks(config) or mixed

    def supports_router_replay(self, config: Any) -> bool:
        # All published ones have experts in every layer.
        return not config.mlp_only_layers and config.decoder_sparse_step == 1
