"""The recurrence of the first Mamba, whose every channel decays at its own rates."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor | None = None,
    return_last_state: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Takes mamba_ssm's arguments, which are [batch, channels or state size, tokens]."""
    steps = F.softplus(dt.float() + (0 if delta_bias is None else delta_bias[:, None]))
    # Tokens are unbound at once. Indexing each would make the backward pass quadratic.
    tokens = (t.float().permute(2, 0, 1)[:, :, None].contiguous() for t in (steps, steps * x, B, C))
    rates, outs = A.T.float().contiguous(), []
    state = steps.new_zeros(len(x), *rates.shape)
    for step, value, key, query in zip(*tokens, strict=True):
        state = torch.baddbmm((step * rates).exp() * state, key.mT, value)
        outs.append(query @ state)
    out = ((torch.cat(outs, 1).mT + x * D[:, None]) * F.silu(z)).to(x.dtype)
    return (out, state.mT.contiguous()) if return_last_state else out
