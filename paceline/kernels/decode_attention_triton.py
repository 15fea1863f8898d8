"""Computes `DecodeAttention.in_torch` with Triton, in a form that a CUDA graph can hold."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.attention import AttentionOptions

_PROGRAMS = 512
"""A small batch splits each sequence's blocks until about this many programs fill the GPU."""
_MAX_SPLITS = 32
_BLOCK_BYTES = 1 << 15
"""Wide heads read a page in several blocks of keys of this size, to fit into shared memory."""
_MOST_SUMS = 1 << 13
"""Programs share out the query heads of a KV head, so that each one's sums fit into registers."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: tuple[Tensor, Tensor],
    block_tables: Tensor,
    lengths: Tensor,
    options: AttentionOptions,
) -> Tensor:
    q, k, v = (t if t.stride(2) == 1 else t.contiguous() for t in (q, k, v))
    (batch, heads, size), (_, page_size, kv_heads, v_size) = q.shape, pages[1].shape
    group = heads // kv_heads
    # tl.dot needs 16 of everything.
    rows, width, v_width = (max(16, triton.next_power_of_2(n)) for n in (group, size, v_size))
    rows = min(rows, max(16, _MOST_SUMS // v_width))
    key_bytes, programs = width * q.element_size(), kv_heads * triton.cdiv(group, rows)
    block = min(page_size, max(16, _BLOCK_BYTES // key_bytes))
    splits = min(_MAX_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, batch * programs)))
    out = q.new_empty(batch, heads, v_size)
    parts = out if splits == 1 else q.new_empty(batch, heads, splits, v_size, dtype=torch.float32)
    log_sums = q.new_empty(batch, heads, splits, dtype=torch.float32)
    _attend_split[batch, programs, splits](
        q, k, v, *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], *pages,
        block_tables, block_tables.stride(0), lengths, parts, log_sums,
        options.scale, q if options.sinks is None else options.sinks,
        options.window or 0, float(options.soft_cap or 0), options.sinks is not None,
        kv_heads, group, size, v_size, page_size, block, splits, rows, width, v_width,
        num_stages=2 if key_bytes <= 256 else 1,
    )  # fmt: skip
    if splits > 1:
        _merge_splits[(batch * heads,)](parts, log_sums, out, splits, v_size, v_width)
    return out


@triton.jit
def _attend_split(  # type: ignore[no-untyped-def]
    q, k, v, q_row, q_head, k_row, k_head, v_row, v_head, key_cache, value_cache,
    block_tables, table_width, lengths, parts, log_sums, scale, sinks,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, HAS_SINKS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
):  # fmt: skip
    """Attends ROWS query heads of one KV head to every SPLITS-th block of one sequence."""
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1) % KV_HEADS, tl.program_id(2)
    rows, in_block = tl.program_id(1) // KV_HEADS * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    columns, v_columns = tl.arange(0, WIDTH), tl.arange(0, V_WIDTH)
    fits, v_fits = columns < SIZE, v_columns < V_SIZE
    length = tl.load(lengths + sequence).to(tl.int32)
    oldest = tl.maximum(length - WINDOW, 0) if WINDOW else 0
    table = block_tables + sequence * table_width
    first_block, num_blocks = oldest // BLOCK, tl.cdiv(length, BLOCK)

    # Only the programs that read the last block need the new token, so each of them stores it.
    if (length > 0) & ((num_blocks - 1 - first_block) % SPLITS == split):
        slot = tl.load(table + (length - 1) // PAGE).to(tl.int64) * PAGE + (length - 1) % PAGE
        new = slot * KV_HEADS + kv_head
        key = tl.load(k + sequence * k_row + kv_head * k_head + columns, fits)
        value = tl.load(v + sequence * v_row + kv_head * v_head + v_columns, v_fits)
        tl.store(key_cache + new * SIZE + columns, key, fits)
        tl.store(value_cache + new * V_SIZE + v_columns, value, v_fits)
    tl.debug_barrier()

    heads, is_head = kv_head * GROUP + rows, rows < GROUP
    own_queries = q + sequence * q_row + heads[:, None] * q_head + columns[None, :]
    queries = tl.load(own_queries, is_head[:, None] & fits[None, :], 0.0)
    row_max = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if HAS_SINKS:  # The first split starts as if it had seen one key, with a value of zero.
        has_sink = is_head & (split == 0)
        row_max = tl.where(has_sink, tl.load(sinks + heads, is_head, 0.0).to(tl.float32), row_max)
        total = tl.where(has_sink, 1.0, total)
    acc = tl.zeros([ROWS, V_WIDTH], tl.float32)
    for index in range(first_block + split, num_blocks, SPLITS):
        page = tl.load(table + index // (PAGE // BLOCK)).to(tl.int64)
        slots = page * PAGE + index % (PAGE // BLOCK) * BLOCK + in_block
        cached = (slots * KV_HEADS + kv_head)[:, None]
        positions = index * BLOCK + in_block
        is_visible = (positions >= oldest) & (positions < length)
        has_key = is_visible[:, None] & fits[None, :]
        has_value = is_visible[:, None] & v_fits[None, :]
        keys = tl.load(key_cache + cached * SIZE + columns[None, :], has_key, 0.0)
        values = tl.load(value_cache + cached * V_SIZE + v_columns[None, :], has_value, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(2 * scores / SOFT_CAP) - 1)  # That is tanh.
        scores = tl.where(is_visible[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        added = tl.dot(probs.to(values.dtype), values, input_precision="ieee")
        total = total * rescale + tl.sum(probs, 1)
        row_max, acc = new_max, acc * rescale[:, None] + added

    total = tl.maximum(total, 1e-30)
    part = (sequence * KV_HEADS * GROUP + heads) * SPLITS + split
    result = (acc / total[:, None]).to(parts.dtype.element_ty)
    own_parts = parts + part[:, None] * V_SIZE + v_columns[None, :]
    tl.store(own_parts, result, is_head[:, None] & v_fits[None, :])
    if SPLITS > 1:
        tl.store(log_sums + part, row_max + tl.log(total), is_head)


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
