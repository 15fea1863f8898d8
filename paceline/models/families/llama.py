"""Llama, from which the other families with Megatron's own layers derive."""

from typing import Any

from paceline.models.families.base import ModelFamily, Weight

WEIGHTS = {
    "decoder.final_layernorm.weight": Weight("replicated", "model.norm.weight"),
    "input_layernorm.weight": Weight("replicated", "input_layernorm.weight"),
    "self_attention.linear_qkv.weight": Weight("qkv", "self_attn.{}_proj.weight"),
    "self_attention.linear_proj.weight": Weight("attention_out", "self_attn.o_proj.weight"),
    "pre_mlp_layernorm.weight": Weight("replicated", "post_attention_layernorm.weight"),
    "mlp.linear_fc1.weight": Weight("gate_up", "mlp.{}_proj.weight"),
    "mlp.linear_fc2.weight": Weight("down", "mlp.down_proj.weight"),
}


class Llama(ModelFamily):
    model_types = ("llama",)
    keeps_file_names = True
    megatron_weights = WEIGHTS

    def megatron_config(self, config: Any) -> dict[str, Any]:
        from torch.nn.functional import silu

        return {
            "normalization": "RMSNorm",
            "layernorm_epsilon": config.rms_norm_eps,
            "gated_linear_unit": True,
            "activation_func": silu,
            "add_bias_linear": False,
        }

    def megatron_lacks(self, config: Any) -> str | None:
        if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
            return "biased projections"
        if getattr(config, "sliding_window", None):
            return "sliding windows"
        if config.hidden_act != "silu":
            return f"the {config.hidden_act} activation"
        rope = config.rope_parameters["rope_type"]
        return f"{rope} RoPE" if rope in ("dynamic", "longrope") else None
