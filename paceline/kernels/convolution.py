"""The short causal convolution, one filter a channel, that hybrids put before a recurrence."""

import torch
from torch import Tensor

from paceline.torch_utils.compiling import fused_on_gpu


@fused_on_gpu
def convolve(rows: Tensor, weight: Tensor) -> Tensor:
    """Slides [channels, width] filters over [tokens, channels], which leaves `width - 1` fewer."""
    width, filters = weight.shape[1], weight.float()
    count = len(rows) - width + 1
    out = rows[:count] * filters[:, 0]
    for offset in range(1, width):
        out = out + rows[offset : offset + count] * filters[:, offset]
    return out.to(rows.dtype)


@fused_on_gpu
def convolve_step(x: Tensor, weight: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """Convolves one new token of each sequence. Returns the outputs, and the next `history`, which
    is [sequences, width - 1, channels]."""
    window = torch.cat([history, x[:, None]], 1)
    return (window * weight.T.float()).sum(1).to(x.dtype), window[:, 1:]
