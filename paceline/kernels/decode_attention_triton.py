"""Computes `DecodeAttention.in_torch` with Triton, in a form that a CUDA graph can hold."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 512
"""A small batch splits each sequence's pages until about this many programs fill the GPU."""
_MAX_SPLITS = 32


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    block_tables: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None,
) -> Tensor:
    """Takes one layer's cache: [2, pages, page size, KV heads, head size]."""
    q, k, v = (t if t.stride(2) == 1 else t.contiguous() for t in (q, k, v))
    (batch, heads, size), (_, _, page_size, kv_heads, _) = q.shape, cache.shape
    group, width = heads // kv_heads, max(16, triton.next_power_of_2(size))
    splits = min(_MAX_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, batch * kv_heads)))
    out = q.new_empty(batch, heads, size)
    parts = out if splits == 1 else q.new_empty(batch, heads, splits, size, dtype=torch.float32)
    log_sums = q.new_empty(batch, heads, splits, dtype=torch.float32)
    _attend_split[batch, kv_heads, splits](
        q, k, v, *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], cache[0], cache[1],
        block_tables, block_tables.stride(0), lengths, parts, log_sums, scale,
        window or 0, kv_heads, group, size, page_size, splits,
        max(16, triton.next_power_of_2(group)), width,  # tl.dot needs 16 rows.
        num_stages=2 if width * q.element_size() <= 256 else 1,  # Wide heads fill shared memory.
    )  # fmt: skip
    if splits > 1:
        _merge_splits[(batch * heads,)](parts, log_sums, out, splits, size, width)
    return out


@triton.jit
def _attend_split(  # type: ignore[no-untyped-def]
    q, k, v, q_row, q_head, k_row, k_head, v_row, v_head, key_cache, value_cache,
    block_tables, table_width, lengths, parts, log_sums, scale,
    WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Attends the query heads of one KV head to every SPLITS-th page of one sequence."""
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows, columns, in_page = tl.arange(0, ROWS), tl.arange(0, WIDTH), tl.arange(0, PAGE)
    length = tl.load(lengths + sequence).to(tl.int32)
    oldest = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    table = block_tables + sequence * table_width
    first_page, num_pages = oldest // PAGE, tl.cdiv(length, PAGE)

    # Only the program that reads the last page needs the new token, so that one stores it.
    if (length > 0) & ((num_pages - 1 - first_page) % SPLITS == split):
        slot = tl.load(table + num_pages - 1).to(tl.int64) * PAGE + (length - 1) % PAGE
        new, fits = (slot * KV_HEADS + kv_head) * SIZE + columns, columns < SIZE
        key = tl.load(k + sequence * k_row + kv_head * k_head + columns, fits)
        value = tl.load(v + sequence * v_row + kv_head * v_head + columns, fits)
        tl.store(key_cache + new, key, fits)
        tl.store(value_cache + new, value, fits)
    tl.debug_barrier()

    heads = kv_head * GROUP + rows
    is_real = (rows < GROUP)[:, None] & (columns < SIZE)[None, :]
    queries = tl.load(
        q + sequence * q_row + heads[:, None] * q_head + columns[None, :], is_real, 0.0
    )
    row_max = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, WIDTH], tl.float32)
    for index in range(first_page + split, num_pages, SPLITS):
        slots = tl.load(table + index).to(tl.int64) * PAGE + in_page
        cached = (slots * KV_HEADS + kv_head)[:, None] * SIZE + columns[None, :]
        positions = index * PAGE + in_page
        is_visible = (positions >= oldest) & (positions < length)
        is_cached = is_visible[:, None] & (columns < SIZE)[None, :]
        keys = tl.load(key_cache + cached, is_cached, 0.0)
        values = tl.load(value_cache + cached, is_cached, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(is_visible[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        added = tl.dot(probs.to(values.dtype), values, input_precision="ieee")
        total = total * rescale + tl.sum(probs, 1)
        row_max, acc = new_max, acc * rescale[:, None] + added

    total = tl.maximum(total, 1e-30)
    part = (sequence * KV_HEADS * GROUP + heads) * SPLITS + split
    result = (acc / total[:, None]).to(parts.dtype.element_ty)
    tl.store(parts + part[:, None] * SIZE + columns[None, :], result, is_real)
    if SPLITS > 1:
        tl.store(log_sums + part, row_max + tl.log(total), rows < GROUP)


@triton.jit
def _merge_splits(  # type: ignore[no-untyped-def]
    parts, log_sums, out, SPLITS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    """Averages one head's partial results, each weighted by its share of the softmax."""
    head, columns = tl.program_id(0), tl.arange(0, WIDTH)
    own = head * SPLITS + tl.arange(0, SPLITS)
    log_sum = tl.load(log_sums + own)
    weights = tl.exp(log_sum - tl.max(log_sum))
    values = tl.load(parts + own[:, None] * SIZE + columns[None, :], (columns < SIZE)[None, :], 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * SIZE + columns, merged.to(out.dtype.element_ty), columns < SIZE)
