"""The modules that stand in for Megatron's own."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import layers as linear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models.moe import of_layer, route
from paceline.torch_utils.devices import fused_on_gpu


@dataclass
class Packed(PackedSeqParams):
    """Megatron hands this object down to each layer's attention and router."""

    layout: AttentionMetadata | None = None
    replay: Tensor | None = None
    """Of this rank's tokens."""


class Attention(SelfAttention):
    """With Transformers' RoPE: the stock one knows no shared prompts, and fewer scalings."""

    rope: tuple[Tensor, Tensor]
    """[positions, head size]: cos and sin."""

    def _adjust_key_value_for_inference(
        self, context: Any, q: Tensor, k: Tensor, *rest: Any, **options: Any
    ) -> Any:
        if context and context.is_static_batching():
            positions = torch.arange(len(q), device=q.device) + context.sequence_len_offset
        elif context:
            positions = context.gpu_view.token_to_pos_ids[: len(q)]
        else:
            positions = self.positions
        q, k = _rotate(q, k, *self.rope, positions)
        return super()._adjust_key_value_for_inference(context, q, k, *rest, **options)

    def forward_pre_attn_and_core_attn(self, *arguments: Any, **options: Any) -> Any:
        if packed := options.get("packed_seq_params"):
            self.positions = packed.layout.positions
        return super().forward_pre_attn_and_core_attn(*arguments, **options)


@fused_on_gpu
def _rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """q and k: [positions, batch, heads, head size]."""
    cos, sin = cos[positions][:, None, None], sin[positions][:, None, None]

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return (x * cos + torch.cat([-high, low], -1) * sin).to(x.dtype)

    return rotate(q), rotate(k)


class CoreAttention(torch.nn.Module):
    """The stock one refuses packed sequences."""

    def __init__(self, *, layer_number: int, softmax_scale: float | None, **_: Any) -> None:
        super().__init__()
        self.layer, self.scale = layer_number, softmax_scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        if packed := options["packed_seq_params"]:
            return packed.layout.attend(self.layer, q, k, v, self.scale, None)
        # A static batch: [positions, batch, heads, head size], with no padding in it.
        is_causal = options["attn_mask_type"] == AttnMaskType.causal
        q, k, v = (t.permute(1, 2, 0, 3) for t in (q, k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=self.scale, enable_gqa=True
        )
        return out.permute(2, 0, 1, 3).flatten(2)


class Router(TopKRouter):
    """Routes exactly as the Transformers models here do, and can replay."""

    hf: Any

    def routing(
        self, logits: Tensor, *, packed_seq_params: Packed | None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        scores, replay = logits.flatten(0, -2), getattr(packed_seq_params, "replay", None)
        weights, ids = route(scores, self.hf, of_layer(replay, self.hf, self.layer_number - 1))
        dense = torch.zeros_like(scores).scatter(1, ids, weights.to(scores.dtype))
        return dense, torch.zeros_like(scores, dtype=torch.bool).scatter(1, ids, True)


def rms_norm(*, config: Any, hidden_size: int, eps: float, **_: Any) -> Any:
    """The stock wrapper refuses sequence parallelism. The flag has the gradient summed for it."""
    norm: Any = torch.nn.RMSNorm(hidden_size, eps=eps)
    norm.weight.sequence_parallel, norm.returns_residual = config.sequence_parallel, False
    return norm


def provide_gradient_kernel() -> None:
    """Megatron takes Apex's kernel for this, which few have built."""
    if not linear._grad_accum_fusion_available:
        linear.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_add_gradient)
        linear._grad_accum_fusion_available = True


def _add_gradient(inputs: Tensor, gradient: Tensor, total: Tensor) -> None:
    """A linear layer's weight gradient goes straight into its float32 sum."""
    if inputs.is_cuda and inputs.dtype != total.dtype:
        torch.addmm(total, gradient.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(gradient.T.float(), inputs.float())
