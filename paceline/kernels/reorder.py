"""Reorders rows with a gradient that is gathered, where autograd's would use atomic additions."""

from typing import Any

import torch
from torch import Tensor


def reorder(rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    """Returns `rows[index]`. Row n gets the gradient of row `inverse[n]` of the result alone."""
    return _Reorder.apply(rows, index, inverse)


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.index_select(0, *ctx.saved_tensors), None, None
