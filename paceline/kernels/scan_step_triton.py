"""Computes `scan_step.in_torch` with Triton, reading and writing each state once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.scan import ScanInputs

_COLUMNS = 32


def step(inputs: ScanInputs, states: Tensor, slots: Tensor) -> Tensor:
    q, k, v, log_decay, *beta = (tensor.contiguous() for tensor in inputs.tensors)
    out, (heads, key_size, value_size) = torch.empty_like(v), inputs.state_shape
    _step[len(slots), heads, triton.cdiv(value_size, _COLUMNS)](
        q, k, v, log_decay, beta[0] if beta else log_decay, states, slots, out,
        bool(beta), heads, key_size, value_size, triton.next_power_of_2(key_size), _COLUMNS,
    )  # fmt: skip
    return out


@triton.jit
def _step(  # type: ignore[no-untyped-def]
    q, k, v, log_decay, beta, states, slots, out,
    HAS_BETA: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Updates some columns of one head's state. No column depends on another."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    own, is_row, is_column = sequence * HEADS + head, rows < KEY_SIZE, columns < VALUE_SIZE
    query = tl.load(q + own * KEY_SIZE + rows, is_row, 0.0).to(tl.float32)[:, None]
    key = tl.load(k + own * KEY_SIZE + rows, is_row, 0.0).to(tl.float32)[:, None]
    value = tl.load(v + own * VALUE_SIZE + columns, is_column, 0.0).to(tl.float32)

    first_row = (tl.load(slots + sequence).to(tl.int64) * HEADS + head) * KEY_SIZE
    cells = states + (first_row + rows[:, None]) * VALUE_SIZE + columns[None, :]
    is_cell = is_row[:, None] & is_column[None, :]
    state = tl.load(cells, is_cell, 0.0) * tl.exp(tl.load(log_decay + own))
    if HAS_BETA:
        value = (value - tl.sum(key * state, 0)) * tl.load(beta + own)
    state += key * value[None, :]
    tl.store(cells, state, is_cell)
    result = tl.sum(query * state, 0).to(out.dtype.element_ty)
    tl.store(out + own * VALUE_SIZE + columns, result, is_column)
