"""Causal attention for one sequence in plain torch, in memory that is linear in its length."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_QUERIES_PER_BLOCK = 512


class AttentionOptions(NamedTuple):
    """What a layer's attention does besides a causal softmax."""

    scale: float
    window: int | None = None
    """How many tokens each one sees, itself included."""
    soft_cap: float | None = None
    sinks: Tensor | None = None
    """For each head, a score that joins the softmax and has no value."""
    bidirectional_spans: Sequence[tuple[int, int]] = ()
    """The ranges of a flat batch whose tokens all see one another, as some models' images do."""


def attend_one(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    """Attends the last queries of one sequence to its keys, all as [tokens, heads, head size]."""
    outs, stop = [], len(k) - len(q)
    # The backward pass would otherwise keep every block's mask or scores.
    recomputes = q.requires_grad and (len(q) > _QUERIES_PER_BLOCK or not _is_plain(options))
    for block in q.split(_QUERIES_PER_BLOCK):
        oldest = max(stop + 1 - options.window, 0) if options.window else 0
        stop += len(block)
        inputs = block, k[oldest:stop], v[oldest:stop], options
        if recomputes:
            outs.append(checkpoint(attend_block, *inputs, use_reentrant=False))
        else:
            outs.append(attend_block(*inputs))
    return torch.cat(outs)


def attend_block(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, is_bidirectional: bool = False
) -> Tensor:
    """Does what `attend_one` does, all at once. Bidirectional queries also see later ones."""
    past = len(k) - len(q)
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(past)
    if options.window:
        mask = mask.triu(past - options.window + 1)
    if is_bidirectional:
        mask[:, past:] |= torch.ones_like(mask[:, past:]).triu()
    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    return masked_attention(q, k, v, mask, options)[0].transpose(0, 1)


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """Takes [batch, heads, tokens, head size]. The mask must hold the window already."""
    # With a mask and fewer KV heads, SDPA on a GPU would fall back to its slowest kernel.
    if q.is_cuda or not _is_plain(options):
        group = q.shape[1] // k.shape[1]  # A single KV head is repeated without a copy.
        k, v = (t[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for t in (k, v))
    if _is_plain(options):
        is_grouped = k.shape[1] < q.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, scale=options.scale, enable_gqa=is_grouped
        )
    scores = (q @ k.mT).float() * options.scale
    if options.soft_cap:
        scores = (scores / options.soft_cap).tanh() * options.soft_cap
    scores = scores.masked_fill(~mask, -1e30)
    if options.sinks is not None:
        sinks = options.sinks.float().view(q.shape[1], -1, 1).expand(*q.shape[:3], 1)
        scores = torch.cat([scores, sinks], -1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v


def _is_plain(options: AttentionOptions) -> bool:
    return not options.soft_cap and options.sinks is None
