"""A linear layer for decode steps, in which a few rows meet a large matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.torch_utils.devices import overlaps_launches

MOST_ROWS = 16


@torch.library.custom_op("paceline::skinny_linear", mutates_args=())
def skinny_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear`. torch.compile sees one operator, so one graph serves every batch."""
    is_skinny = x.numel() <= MOST_ROWS * x.shape[-1] and x.dtype == torch.bfloat16
    if not (is_skinny and weight.is_contiguous() and overlaps_launches(x.device)):
        return F.linear(x, weight, bias).contiguous()
    from paceline.kernels.skinny_linear_triton import linear  # A CPU may have no Triton.

    return linear(x, weight, bias)


@skinny_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))
