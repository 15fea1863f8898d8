"""Stands in for the functions through which Transformers' layers mix tokens.

Each takes Transformers' arguments, for a batch of one, and hands the work to the current `Batch`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from paceline.kernels.attention import AttentionOptions
from paceline.kernels.scan import ScanInputs
from paceline.models.packed.batch import ForwardContext
from paceline.torch_utils.compiling import fused_on_gpu


def attention(
    context: ForwardContext, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **given: Any
) -> tuple[Tensor, None]:
    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))
    # Qwen2-MoE does not pass its window on: it leaves that to a mask, and there is none here.
    window = given.get("sliding_window", getattr(module, "sliding_window", None))
    spans = context.bidirectional_spans if window or not context.only_in_windows else ()
    scale = given.get("scaling") or q.shape[-1] ** -0.5
    options = AttentionOptions(scale, window, given.get("softcap"), given.get("s_aux"), spans)
    if getattr(module, "expand_kv", None) is not keep_latents:
        return context.batch.attend(q, k, v, options)[None].contiguous(), None
    # The projection that would expand each latent is applied to queries and outputs instead.
    size, expansion = (
        module.qk_nope_head_dim,
        module.kv_b_proj.weight.unflatten(0, (q.shape[1], -1)),
    )
    q = torch.cat(
        [torch.einsum("thk,hkl->thl", q[..., :size], expansion[:, :size]), q[..., size:]], 2
    )
    out = torch.einsum("thl,hvl->thv", context.batch.attend(q, k, v, options), expansion[:, size:])
    return out[None].contiguous(), None


def keep_latents(latents: Tensor, rotary_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for `expand_kv` of latent attention, and gives all heads one key and one value."""
    return torch.cat([latents, rotary_keys], -1), latents


def causal_conv1d(
    context: ForwardContext,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    out = context.batch.convolve(x[0].T, weight)
    out = out if bias is None else (out + bias).to(x.dtype)
    return (ACT2FN[activation](out) if activation else out).T[None]


def gated_delta_rule(
    context: ForwardContext, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: Any
) -> tuple[Tensor, None]:
    q, k = (_for_each_head(t, v.shape[2]) for t in _normalized(q[0], k[0]))
    return context.batch.scan(ScanInputs(q, k, v[0], g[0].float(), beta[0].float()))[None], None


@fused_on_gpu
def _normalized(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    def unit(x: Tensor) -> Tensor:
        return x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    return (unit(q) * q.shape[-1] ** -0.5).to(q.dtype), unit(k).to(k.dtype)


def mamba2_scan(
    context: ForwardContext,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    steps = F.softplus(dt[0].float() + dt_bias).clamp(*dt_limit)
    q, k = (_for_each_head(t[0], len(A)) for t in (C, B))
    out = context.batch.scan(ScanInputs(q, k, (x[0] * steps[..., None]).to(x.dtype), steps * A))
    return torch.addcmul(out.float(), D[:, None], x)


def _for_each_head(grouped: Tensor, heads: int) -> Tensor:
    """Repeats [tokens, groups, size] to [tokens, heads, size]."""
    return grouped[:, :, None].expand(-1, -1, heads // grouped.shape[1], -1).flatten(1, 2)


RECURRENT: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": causal_conv1d,
    "torch_chunk_gated_delta_rule": gated_delta_rule,
    "mamba2_chunk_scan": mamba2_scan,
}
"""The stand-ins by the name that a function has in each of Transformers' modeling files."""
