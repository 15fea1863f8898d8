"""Builds one rank's part of Megatron-Core's GPTModel from a Transformers config."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from paceline.config.rollout import RolloutConfig
from paceline.config.trainer import TrainerConfig
from paceline.extras import is_installed
from paceline.models.megatron import layers
from paceline.models.megatron.weight_map import Piece, Split, padded_vocabulary, pieces
from paceline.models.spec import ModelSpec


def build_model(
    spec: ModelSpec, device: torch.device, sizes: TrainerConfig | RolloutConfig, **options: Any
) -> Any:
    """Its weights are zero. `options` go to the TransformerConfig."""
    _join_groups(device, sizes)
    layers.provide_gradient_kernel()
    hf, uses_te = spec.config, device.type == "cuda" and is_installed("transformer_engine")
    config = TransformerConfig(**_settings(spec, device, sizes, uses_te) | options)
    count = config.num_layers // sizes.pipeline_parallel
    model = GPTModel(
        config,
        TransformerBlockSubmodules([_layer(config, uses_te)] * count, layers.rms_norm),
        vocab_size=padded_vocabulary(hf.vocab_size, sizes.tensor_parallel),
        max_sequence_length=spec.max_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="none",
    )
    for parameter in model.parameters():  # Norms are born in fp32 on the CPU, whatever is asked.
        parameter.data = parameter.data.to(device, spec.dtype).zero_()
    positions = torch.arange(spec.max_length + 1, device=device)
    cos, sin = LlamaRotaryEmbedding(hf).to(device)(positions.float(), positions[None])
    for layer in model.decoder.layers:
        layer.self_attention.rope = cos[0], sin[0]
        if config.num_moe_experts:
            layer.mlp.router.hf = hf
    return model


def pieces_of(model: Any, spec: ModelSpec) -> dict[str, list[Piece]]:
    """By the name of each parameter."""
    first, shape = model.decoder.layers[0], spec.dims
    split = Split(
        parallel_state.get_tensor_model_parallel_rank(),
        model.config.tensor_model_parallel_size,
        first.layer_number - 1,
        first.mlp.local_expert_indices[0] if shape.experts else 0,
    )
    return {name: pieces(name, shape, split) for name, _ in model.named_parameters()}


def _join_groups(device: torch.device, sizes: TrainerConfig | RolloutConfig) -> None:
    """Uses torch's default group if there is one, and otherwise makes a group of one."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            sizes.tensor_parallel,
            sizes.pipeline_parallel,
            expert_model_parallel_size=sizes.expert_parallel,
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,
        )
        # Nothing here is random: the weights are loaded, and there is no dropout.
        tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)


def _settings(
    spec: ModelSpec, device: torch.device, sizes: TrainerConfig | RolloutConfig, uses_te: bool
) -> dict[str, Any]:
    hf, shape = spec.config, spec.dims
    experts = {
        "num_moe_experts": shape.experts,
        "moe_ffn_hidden_size": shape.ffn,
        "moe_router_topk": shape.num_experts_per_tok,
        "moe_router_pre_softmax": True,
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
        "moe_grouped_gemm": uses_te,
        "inference_moe_token_dispatcher_type": "nccl",  # The other wants NVLink's multicast.
    }
    return (experts if shape.experts else {}) | {
        "num_layers": shape.layers,
        "hidden_size": shape.hidden,
        "ffn_hidden_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "kv_channels": shape.head_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "bias_activation_fusion": device.type == "cuda",
        "add_bias_linear": False,
        "add_qkv_bias": hf.model_type == "qwen2",
        "qk_layernorm": hf.model_type.startswith("qwen3"),
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": spec.dtype,
        "pipeline_dtype": spec.dtype,
        "bf16": spec.dtype == torch.bfloat16,
        "transformer_impl": "transformer_engine" if uses_te else "local",
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
        "tensor_model_parallel_size": sizes.tensor_parallel,
        "pipeline_model_parallel_size": sizes.pipeline_parallel,
        "expert_model_parallel_size": sizes.expert_parallel,
        "expert_tensor_parallel_size": 1,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
    }


def _layer(config: Any, uses_te: bool) -> Any:
    """TransformerEngine brings its linear layers, norms and grouped experts."""
    options = config.num_moe_experts, config.moe_grouped_gemm, config.qk_layernorm
    if uses_te:
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(*options)
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(*options, normalization="RMSNorm")
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = layers.rms_norm
    attention, mlp = layer.submodules.self_attention, layer.submodules.mlp
    attention.module, attention.submodules.core_attention = layers.Attention, layers.CoreAttention
    if config.qk_layernorm and not uses_te:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = layers.rms_norm
    if config.num_moe_experts:
        mlp.keywords["submodules"].router = layers.Router
    return layer
