"""Computes `state_passing.in_torch` with Triton.

A state's gradient obeys the same recurrence, backwards and with keys and erasers exchanged, so one
kernel serves both passes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.chunks import ChunkUpdates, Level

_COLUMNS = 32


def in_triton(updates: ChunkUpdates, level: Level, states: Tensor) -> tuple[Tensor, ...]:
    erasers = torch.zeros_like(updates.keys) if updates.erasers is None else updates.erasers
    return _PassStates.apply(*updates[:3], erasers, states, level)


class _PassStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        keys, values, decays, erasers, states, ctx.level = inputs
        before, written, last = _launch(ctx.level, [keys, values, decays, erasers, states])
        ctx.save_for_backward(keys, decays, erasers, before, written)
        return before, written, last

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        keys, decays, erasers, before, written = ctx.saved_tensors
        of_before, of_written, of_last = grads
        of_after, of_values, of_states = _launch(
            ctx.level, [erasers, of_written, decays, keys, of_last, of_before], backwards=True
        )
        of_decays = (before.float() * of_after).sum((2, 3))
        return written @ of_after.mT, of_values, of_decays, of_values @ before.mT, of_states, None


def _launch(level: Level, tensors: list[Tensor], backwards: bool = False) -> tuple[Tensor, ...]:
    """Takes `ChunkUpdates`, the first states and, backwards, a term to add after each chunk."""
    keys, values, decays, erasers, states, *added = (tensor.contiguous() for tensor in tensors)
    (count, heads, tokens, key_size), value_size = keys.shape, values.shape[3]
    before = keys.new_empty(count, heads, key_size, value_size)
    written, last = torch.empty_like(values), torch.empty_like(states)
    _pass[len(states), heads, triton.cdiv(value_size, _COLUMNS)](
        keys, values, decays, erasers, states, added[0] if backwards else before,
        level.order, level.lengths, level.offsets, before, written, last,
        backwards, heads, tokens, key_size, value_size,
        max(16, triton.next_power_of_2(key_size)), _COLUMNS,
        num_stages=2 if key_size * keys.element_size() <= 256 else 1,
    )  # fmt: skip
    return before, written, last


@triton.jit
def _pass(  # type: ignore[no-untyped-def]
    keys, values, decays, erasers, states, added, order, lengths, offsets, before, written, last,
    BACKWARDS: tl.constexpr, HEADS: tl.constexpr, TOKENS: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Carries some columns of one head's state along one sequence. None depends on another."""
    rank, head, tokens = tl.program_id(0), tl.program_id(1), tl.arange(0, TOKENS)[:, None]
    rows, columns = tl.arange(0, ROWS), (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None]
    is_key, is_value = rows[None] < KEY_SIZE, columns < VALUE_SIZE
    cells, is_cell = rows[:, None] * VALUE_SIZE + columns, (rows[:, None] < KEY_SIZE) & is_value
    own = (tl.load(order + rank) * HEADS + head) * KEY_SIZE * VALUE_SIZE + cells
    state, length = tl.load(states + own, is_cell, 0.0), tl.load(lengths + rank).to(tl.int32)
    for step in range(length):
        offset = tl.load(offsets + (length - 1 - step if BACKWARDS else step))
        chunk = (offset + rank) * HEADS + head
        at_state = chunk * KEY_SIZE * VALUE_SIZE + cells
        at_keys = (chunk * TOKENS + tokens) * KEY_SIZE + rows[None]
        at_values = (chunk * TOKENS + tokens) * VALUE_SIZE + columns
        rounded = state.to(before.dtype.element_ty)
        tl.store(before + at_state, rounded, is_cell)
        erased = tl.dot(tl.load(erasers + at_keys, is_key, 0.0), rounded, input_precision="ieee")
        value = (tl.load(values + at_values, is_value, 0.0) + erased).to(rounded.dtype)
        tl.store(written + at_values, value, is_value)
        key = tl.trans(tl.load(keys + at_keys, is_key, 0.0))
        state = state * tl.load(decays + chunk) + tl.dot(key, value, input_precision="ieee")
        if BACKWARDS:
            state += tl.load(added + at_state, is_cell, 0.0)
    tl.store(last + own, state, is_cell)
