"""Builds one rank's part of Megatron-Core's GPTModel from a Transformers config."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from paceline.config.parallel import ParallelConfig
from paceline.models.architecture import model_config
from paceline.models.megatron import layers, patches
from paceline.models.megatron.stage import Stage
from paceline.models.megatron.weight_map import padded_vocabulary, stage_layers
from paceline.models.spec import ModelSpec

_initialized_on = weakref.WeakSet[Any]()
"""The default group within which Megatron's own were made."""


def build_model(
    spec: ModelSpec, device: torch.device, parallel: ParallelConfig, **options: Any
) -> Any:
    """Returns a model whose weights are zero. `options` go to the TransformerConfig."""
    _init_process_groups(device, parallel)
    patches.provide_gradient_kernel()
    config = TransformerConfig(**_settings(spec, device, parallel) | options)
    stages = stage_layers(spec.dims.layers, parallel.pipeline)
    own = stages[parallel_state.get_pipeline_model_parallel_rank()]
    is_native = bool(spec.family.megatron_weights)
    specs = [_layer_spec(config)] * len(own) if is_native else []
    model = GPTModel(
        config,
        TransformerBlockSubmodules(specs, layers.rms_norm),
        vocab_size=padded_vocabulary(spec.vocab_size, parallel.tensor),
        max_sequence_length=spec.max_length,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=model_config(spec).tie_word_embeddings,
        position_embedding_type="none",
    )
    if is_native:
        positions = torch.arange(spec.max_length + 1, device=device)
        cos, sin = LlamaRotaryEmbedding(spec.config).to(device)(positions.float(), positions[None])
        for layer in model.decoder.layers:
            layer.self_attention.rope = cos[0], sin[0]
    else:
        model.decoder = Stage(spec, config, own, device)
    for parameter in model.parameters():  # Norms are born in fp32 on the CPU, whatever is asked.
        parameter.data = parameter.data.to(device, spec.dtype).zero_()
    return model


def _init_process_groups(device: torch.device, parallel: ParallelConfig) -> None:
    """Uses torch's default group if there is one, and otherwise makes a group of one."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if dist.group.WORLD not in _initialized_on:  # A vLLM that fails to start destroys all groups.
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            parallel.tensor,
            parallel.pipeline,
            expert_model_parallel_size=parallel.expert,
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,
        )
        # Nothing here is random: the weights are loaded, and there is no dropout.
        tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)
        _initialized_on.add(dist.group.WORLD)


def _settings(spec: ModelSpec, device: torch.device, parallel: ParallelConfig) -> dict[str, Any]:
    dims, settings = spec.dims, spec.family.megatron_config(spec.config)
    if dims.layers % parallel.pipeline:
        stages = "|".join("t" * len(one) for one in stage_layers(dims.layers, parallel.pipeline))
        settings |= {"pipeline_model_parallel_layout": f"E{stages}L"}
    if dims.experts:
        settings |= {"num_moe_experts": dims.experts, "moe_ffn_hidden_size": dims.ffn}
    return settings | {
        "num_layers": dims.layers,
        "hidden_size": dims.hidden,
        "ffn_hidden_size": dims.ffn,
        "num_attention_heads": dims.heads,
        "num_query_groups": dims.kv_heads,
        "kv_channels": dims.head_size,
        "bias_activation_fusion": device.type == "cuda",
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": spec.dtype,
        "pipeline_dtype": spec.dtype,
        "bf16": spec.dtype == torch.bfloat16,
        "transformer_impl": "local",
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
        "tensor_model_parallel_size": parallel.tensor,
        "pipeline_model_parallel_size": parallel.pipeline,
        "expert_model_parallel_size": parallel.expert,
        "expert_tensor_parallel_size": 1,
        "variable_seq_lengths": True,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_dtype": "fp32",
        "inference_moe_token_dispatcher_type": "nccl",  # The other wants NVLink's multicast.
    }


def _layer_spec(config: Any) -> Any:
    """Returns the spec of a dense layer, which is the same with and without TransformerEngine."""
    layer = gpt_layer_specs.get_gpt_layer_local_spec(
        qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = layers.rms_norm
    attention = layer.submodules.self_attention
    attention.module, attention.submodules.core_attention = layers.Attention, layers.CoreAttention
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = layers.rms_norm
    return layer
