"""Computes `skinny_linear` with Triton. It reads weights while the kernel before it still runs."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from paceline.kernels.skinny_linear import MOST_ROWS
from paceline.torch_utils.devices import overlaps_launches


def settings(outputs: int, inputs: int) -> tuple[int, int, int, int, int]:
    return 16, 4, 64 if outputs > 4096 else 128, 4, 1


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (outputs, inputs), overlaps = weight.shape, overlaps_launches(x.device)
    out = torch.empty(*x.shape[:-1], outputs, dtype=x.dtype, device=x.device)
    block, warps, depth, stages, prefetch = settings(outputs, inputs)
    _linear[(triton.cdiv(outputs, block),)](
        x.contiguous(), weight, bias, out, x.numel() // inputs,
        outputs, inputs, MOST_ROWS, block, warps, depth, overlaps, prefetch,
        num_warps=warps, num_stages=stages, launch_pdl=overlaps,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _linear(  # type: ignore[no-untyped-def]
    x, weight, bias, out, count, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, WARPS: tl.constexpr, DEPTH: tl.constexpr, OVERLAPS: tl.constexpr,
    PREFETCH: tl.constexpr,
):  # fmt: skip
    """Computes BLOCK outputs of every row. Each warp sums over its own DEPTH inputs at a time."""
    outputs, rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, ROWS)
    inputs = tl.arange(0, WARPS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    is_output, is_row = outputs < OUTPUTS, rows < count
    own = weight + tl.minimum(outputs, OUTPUTS - 1).to(tl.int64) * INPUTS
    if OVERLAPS:
        if PREFETCH:
            lines = tl.minimum(tl.arange(0, 32 * PREFETCH) * 64, INPUTS - 1)
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1];", "=r,l", [own[:, None] + lines[None, :]], tl.int32,
                False, 1,
            )  # fmt: skip
        gdc_wait()
        gdc_launch_dependents()
    sums = tl.zeros([WARPS, BLOCK, ROWS], tl.float32)
    for start in range(0, INPUTS, WARPS * DEPTH):
        now = start + inputs
        weights = tl.load(own[None, :, None] + now[:, None, :], now[:, None, :] < INPUTS, 0.0)
        has_value = (now[:, :, None] < INPUTS) & is_row[None, None, :]
        values = tl.load(x + rows[None, None, :] * INPUTS + now[:, :, None], has_value, 0.0)
        sums = tl.dot(weights, values, sums, input_precision="ieee")
    total = tl.sum(sums, 0)
    if bias is not None:
        total += tl.load(bias + outputs, is_output, 0.0)[:, None]
    is_cell = is_output[:, None] & is_row[None, :]
    tl.store(out + rows[None, :] * OUTPUTS + outputs[:, None], total, is_cell)
