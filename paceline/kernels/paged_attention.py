"""Computes causal attention over a paged cache, for Megatron's dynamic engine."""

import itertools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.attention import AttentionOptions, attend_one

PAGE_SIZE = 64


class Pages(NamedTuple):
    """Says where the sequences of one step lie, in the queries and in the cache."""

    offsets: Tensor
    """They cut the queries into the ends of the sequences."""
    lengths: Tensor
    table: Tensor
    """The pages of each sequence, as [sequences, pages]."""
    most_queries: int


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, pages: Pages, options: AttentionOptions
) -> Tensor:
    """Takes q as [tokens, heads, size], and k and v as [pages, page size, KV heads, size]."""
    assert not options.soft_cap
    return (in_triton if q.is_cuda else in_torch)(q, k, v, pages, options)


def in_torch(q: Tensor, k: Tensor, v: Tensor, pages: Pages, options: AttentionOptions) -> Tensor:
    out = torch.zeros_like(q)
    spans = itertools.pairwise(pages.offsets.tolist())
    for (start, stop), length, row in zip(spans, pages.lengths.tolist(), pages.table, strict=False):
        if start < stop and length:
            own = row[: -(-length // k.shape[1])]
            keys, values = (cache[own].flatten(0, 1)[:length] for cache in (k, v))
            out[start:stop] = attend_one(q[start:stop], keys, values, options)
    return out


def in_triton(q: Tensor, k: Tensor, v: Tensor, pages: Pages, options: AttentionOptions) -> Tensor:
    """Computes what `in_torch` does, but reads nothing on the host, so a CUDA graph can hold it."""
    offsets, lengths, table, most_queries = pages
    q, (_, page, kv_heads, size) = q.contiguous(), k.shape
    out, group = torch.zeros_like(q), q.shape[1] // kv_heads
    block_h = triton.next_power_of_2(group)
    tokens = max(1, (16 if most_queries == 1 else 64) // block_h)  # tl.dot needs 16 rows.
    _attend[len(lengths), kv_heads, triton.cdiv(most_queries, tokens)](
        q, k, v, out, offsets, lengths, table, table.stride(0), options.scale, options.sinks,
        kv_heads, group, size, page, tokens, block_h, max(16, triton.next_power_of_2(size)),
        options.window or 0, num_stages=3 if size <= 128 else 1,  # More would not fit on chip.
    )  # fmt: skip
    return out


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    q, k, v, out, offsets, lengths, table, table_width, scale, sinks,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_H: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """One program has TOKENS queries of a sequence, with all the heads that share one KV head.
    It walks that sequence's pages, and keeps a running softmax."""
    sequence, kv_head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * TOKENS
    start = tl.load(offsets + sequence)
    count, length = tl.load(offsets + sequence + 1) - start, tl.load(lengths + sequence)
    rows, columns, slots = tl.arange(0, TOKENS * BLOCK_H), tl.arange(0, WIDTH), tl.arange(0, PAGE)
    token, in_group = first + rows // BLOCK_H, rows % BLOCK_H
    is_real = ((token < count) & (in_group < GROUP))[:, None] & (columns < SIZE)[None, :]
    head = ((start + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + in_group
    q_offsets = head[:, None] * SIZE + columns[None, :]
    queries = tl.load(q + q_offsets, is_real, 0.0)

    past = length - count
    num_keys = tl.where(first < count, tl.minimum(length, past + first + TOKENS), 0)
    row_max = tl.full([TOKENS * BLOCK_H], -1e30, tl.float32)
    total = tl.zeros([TOKENS * BLOCK_H], tl.float32)
    acc = tl.zeros([TOKENS * BLOCK_H, WIDTH], tl.float32)
    if sinks is not None:  # The softmax starts with one score that has no value.
        row_max = tl.load(sinks + kv_head * GROUP + in_group, in_group < GROUP, 0.0).to(tl.float32)
        total += 1.0
    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(past + first + 1 - WINDOW, 0)
    for index in range(oldest // PAGE, tl.cdiv(num_keys, PAGE)):
        page = tl.load(table + sequence * table_width + index).to(tl.int64)
        position = index * PAGE + slots
        cached = ((page * PAGE + slots) * KV_HEADS + kv_head)[:, None] * SIZE + columns[None, :]
        is_cached = (position < num_keys)[:, None] & (columns < SIZE)[None, :]
        keys = tl.load(k + cached, is_cached, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(position[None, :] <= (past + token)[:, None], scores, -float("inf"))
        if WINDOW > 0:
            is_near = position[None, :] > (past + token - WINDOW)[:, None]
            scores = tl.where(is_near, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        values = tl.load(v + cached, is_cached, 0.0)
        added = tl.dot(probs.to(values.dtype), values, input_precision="ieee")
        total = total * rescale + tl.sum(probs, 1)
        row_max, acc = new_max, acc * rescale[:, None] + added
    result = acc / tl.maximum(total, 1e-30)[:, None]
    tl.store(out + q_offsets, result.to(queries.dtype), is_real)
