"""Builds Megatron-Core's GPTModel from a Transformers config, without TransformerEngine."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from paceline.devices import fused_on_gpu
from paceline.models.attention import Layout
from paceline.models.megatron_names import head_size
from paceline.models.spec import ModelSpec


@dataclass
class _Batch(PackedSeqParams):
    """Megatron hands this object down to each layer's core attention."""

    layout: Layout | None = None
    rope: tuple[Tensor, Tensor] | None = None


class _CoreAttention(torch.nn.Module):
    """The stock one refuses packed sequences, and the stock RoPE knows no shared prompts."""

    def __init__(self, *, layer_number: int, softmax_scale: float | None, **_: Any) -> None:
        super().__init__()
        self.layer, self.scale = layer_number, softmax_scale

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, mask: None, *, packed_seq_params: _Batch, **_: Any
    ) -> Tensor:
        layout, rope = packed_seq_params.layout, packed_seq_params.rope
        assert layout and rope
        q, k = _rotate(q, k, *rope)
        return layout.attend(self.layer, q, k, v, self.scale, None)


@fused_on_gpu
def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return (x * cos + torch.cat([-high, low], -1) * sin).to(x.dtype)

    return rotate(q), rotate(k)


def join_ranks(device: torch.device) -> None:
    """Uses torch's default group if there is one, and otherwise makes a group of one."""
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        # Nothing here is random: the weights are loaded, and there is no dropout.
        tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)


def build_model(spec: ModelSpec, device: torch.device) -> Any:
    """The weights are left unset."""
    hf = spec.config
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=head_size(hf),
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=device.type == "cuda",
        add_bias_linear=False,
        add_qkv_bias=hf.model_type == "qwen2",
        qk_layernorm=hf.model_type == "qwen3",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=spec.dtype,
        bf16=spec.dtype == torch.bfloat16,
        transformer_impl="local",
        perform_initialization=False,
        use_cpu_initialization=device.type == "cpu",
        # Gradients are summed over ranks, never averaged: the step divides by its token count.
        calculate_per_token_loss=True,
    )
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    layer.submodules.self_attention.submodules.core_attention = _CoreAttention
    model = GPTModel(
        config,
        layer,
        vocab_size=hf.vocab_size,
        max_sequence_length=spec.max_length,
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="none",
    )
    model.to(device, spec.dtype)  # The norms are born in fp32 on the CPU, whatever the config says.
    model.rope = LlamaRotaryEmbedding(hf).to(device)  # Knows the llama3 and YaRN scalings too.
    return model


def hidden_states(model: Any, tokens: Tensor, layout: Layout) -> Tensor:
    """[tokens, hidden] for a pack."""
    cos, sin = model.rope(torch.empty(0, device=tokens.device), layout.positions[None])
    batch = _Batch(qkv_format="thd", layout=layout, rope=(cos[0, :, None], sin[0, :, None]))
    return model(
        input_ids=tokens[None],
        position_ids=None,
        attention_mask=None,
        packed_seq_params=batch,
        output_processor=lambda *, hidden_states, **_: hidden_states[:, 0],
    )


def head_weight(model: Any) -> Tensor:
    """[vocabulary, hidden]."""
    if model.share_embeddings_and_output_weights:
        return model.shared_embedding_or_output_weight()
    return model.output_layer.weight
