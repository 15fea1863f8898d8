"""Tiny mixtures of experts, one for each way to route."""

import torch

from tests.support.models import DELTA_NET, random_model

_SIZES = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN = _SIZES | {"num_experts": 8, "shared_expert_intermediate_size": 32}
_GROUPED = _SIZES | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
_GROUPED |= {"routed_scaling_factor": 2.5}
_DENSE_FIRST = _GROUPED | {"first_k_dense_replace": 1, "num_hidden_layers": 3}
_LATENT = _DENSE_FIRST | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
MIXTURES = {
    "mixtral": {},
    "qwen2_moe": {"mlp_only_layers": [0], "use_sliding_window": False},
    "qwen3_moe": {},
    "qwen3_5_moe": {},
    "qwen3_next": DELTA_NET | _QWEN,
    "gpt_oss": {},
    "glm4_moe": _DENSE_FIRST,
    "glm4_moe_lite": _LATENT,
    "deepseek_v2": _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 32}
    | {"rotary_dim": 16, "partial_rotary_factor": 0.5, "scoring_func": "sigmoid"}
    | {"use_routing_bias": True},
    "nemotron_h": _GROUPED,
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
    | {"moe_intermediate_size": 32, "head_dim": 32, "global_head_dim": 64}
    | {"num_hidden_layers": 2, "num_kv_shared_layers": 0}
    | {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2_moe": _SIZES
    | {"num_experts": 8, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "phimoe": {"router_jitter_noise": 0.2},
    "jamba": {},
}
"""Some keys are for vLLM alone, and are in the published configs."""
NEWER_MIXTURES = {
    # With few heads, the indexer's scores would tie at zero, and any choice of keys be right.
    "glm_moe_dsa": _LATENT | {"index_topk": 8, "index_head_dim": 32, "index_n_heads": 32},
    "sarvam_mla": _LATENT | {"num_experts": 8},
    "sarvam_moe": _DENSE_FIRST | {"num_experts": 8, "head_dim": 32},
    "bailing_hybrid": _LATENT
    | {"num_experts": 8, "head_dim": 32}
    | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]},
}
"""Transformers 5.17 has only the first of these."""


def random_mixture(kind, seed=0, **shape):
    """Biases on the choice of experts start as zeros, which would hide their loss."""
    model = random_model(kind, seed, **(MIXTURES | NEWER_MIXTURES)[kind] | shape)
    for name, buffer in model.named_buffers():
        if name.endswith("_bias"):
            buffer += 0.1 * torch.randn_like(buffer)
    return model
