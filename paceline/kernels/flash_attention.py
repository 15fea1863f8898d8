"""Runs torch's flash attention over sequences of any lengths, and adds attention sinks to it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.kernels.attention import AttentionOptions

Lengths = tuple[Tensor, Tensor, int, int]
"""The cumulative lengths of the queries and of the keys, and the longest of each."""


def flash_takes(q: Tensor, v: Tensor, options: AttentionOptions) -> bool:
    fits = q.shape[-1] % 8 == 0 and v.shape[-1] <= q.shape[-1] <= 256 and not options.soft_cap
    is_half = q.is_cuda and q.dtype != torch.float32
    return fits and is_half and torch.cuda.get_device_capability(q.device)[0] >= 8


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: AttentionOptions
) -> Tensor:
    """Takes [tokens, heads, head size]. A sequence's last query is aligned to its last key."""
    size, settings = v.shape[-1], dict[str, Any](scale=options.scale)
    if size < q.shape[-1]:  # Latent attention has values that are narrower than its keys.
        v = F.pad(v, (0, q.shape[-1] - size))
    if options.window:
        settings |= {"window_size_left": options.window - 1, "window_size_right": 0}
    if options.sinks is None:
        return _forward(q, k, v, lengths, settings)[0][..., :size]
    return _WithSinks.apply(q, k, v, options.sinks.float(), lengths, settings)[..., :size]


def _forward(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, settings: dict[str, Any]) -> Any:
    return torch.ops.aten._flash_attention_forward(
        q, k, v, *lengths, dropout_p=0.0, is_causal=True, return_debug_mask=False, **settings
    )


class _WithSinks(torch.autograd.Function):
    """Adds each head's sink to the softmax's denominator.

    Rescaling the output under autograd would train wrongly, as flash's log-sum-exp has no gradient.
    Its backward kernel is right, though, when given the output and log-sum-exp with the sinks in.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, lengths: Lengths, settings: Any
    ) -> Tensor:
        out, log_sums, *ctx.rng_state, _ = _forward(q, k, v, lengths, settings)
        totals = torch.logaddexp(log_sums, sinks[:, None])  # They are [heads, tokens].
        out = (out * (log_sums - totals).exp().T[..., None]).to(q.dtype).contiguous()
        ctx.save_for_backward(q, k, v, out, totals, sinks)
        ctx.lengths, ctx.settings = lengths, settings
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, out, totals, sinks = ctx.saved_tensors
        grads = torch.ops.aten._flash_attention_backward(
            grad.contiguous(), q, k, v, out, totals, *ctx.lengths, 0.0, True, *ctx.rng_state,
            **ctx.settings,
        )  # fmt: skip
        sink_probs = (sinks[:, None] - totals).exp()
        return *grads, -(sink_probs * (grad.float() * out).sum(-1).T).sum(1), None, None
