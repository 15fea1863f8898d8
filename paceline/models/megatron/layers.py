"""Defines the modules that stand in for Megatron's own in its dense layers."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from paceline.kernels.attention import AttentionOptions
from paceline.models.megatron.images import ImageFeatures
from paceline.torch_utils.compiling import fused_on_gpu


@dataclass
class PackedParams(PackedSeqParams):
    """Describes a flat batch. Megatron hands this object down to the layers."""

    batch: Any = None
    """A `Batch`, which knows the tokens that may mix."""
    positions: Any = None
    """Each token's rotary position, as [tokens] or [axes, tokens]."""
    images: ImageFeatures | None = None
    replay: Tensor | None = None
    """The experts to replay. This and `images` cover only this rank's tokens."""


class Attention(SelfAttention):
    """Applies Transformers' RoPE, as Megatron's knows no shared prompts, and fewer scalings."""

    rope: tuple[Tensor, Tensor]
    """The cosines and sines, each [positions, head size]."""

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
            self.positions = packed.positions
        return super().forward_pre_attn_and_core_attn(*arguments, **options)


@fused_on_gpu
def _rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Applies RoPE to q and k, which are [positions, batch, heads, head size]."""
    cos, sin = cos[positions][:, None, None], sin[positions][:, None, None]

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return (x * cos + torch.cat([-high, low], -1) * sin).to(x.dtype)

    return rotate(q), rotate(k)


class CoreAttention(torch.nn.Module):
    """Attends over packed sequences, which Megatron's own core attention refuses."""

    def __init__(self, *, softmax_scale: float | None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        if packed := options["packed_seq_params"]:
            scale = self.scale or q.shape[-1] ** -0.5
            return packed.batch.attend(q, k, v, AttentionOptions(scale))
        # A static batch: [positions, batch, heads, head size], with no padding in it.
        is_causal = options["attn_mask_type"] == AttnMaskType.causal
        q, k, v = (t.permute(1, 2, 0, 3) for t in (q, k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, is_causal=is_causal, scale=self.scale, enable_gqa=True
        )
        return out.permute(2, 0, 1, 3).flatten(2)


def rms_norm(*, config: Any, hidden_size: int, eps: float, **_: Any) -> Any:
    """Returns a norm that takes sequence parallelism, as Megatron's wrapper of torch's does not."""
    norm: Any = torch.nn.RMSNorm(hidden_size, eps=eps)
    norm.weight.sequence_parallel = config.sequence_parallel  # Megatron then sums its gradient.
    norm.returns_residual = False
    return norm
