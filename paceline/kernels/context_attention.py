"""Mixes the tokens of a flat batch that is spread over several ranks, as DeepSpeed-Ulysses does.

Rank `r` of `n` has every `n`th token, from token `r` on. Only to mix them do the ranks trade their
own tokens of all heads for all tokens of their own heads. Each then has an equal part of the
attention, whatever the sequences' lengths, and shared prefixes, windows and recurrences all hold.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from paceline.kernels.attention import AttentionOptions
from paceline.kernels.scan import ScanInputs
from paceline.kernels.varlen_attention import AttentionMetadata


@dataclass(frozen=True)
class ContextParallelBatch:
    """Is a `Batch` of this rank's tokens. The ranks of `group` must divide tokens and heads."""

    whole: AttentionMetadata
    group: dist.ProcessGroup

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if (copies := self.group.size() // math.gcd(k.shape[1], self.group.size())) > 1:
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        if options.sinks is not None:
            options = options._replace(sinks=self._own_rows(options.sinks))
        out = self.whole.attend(self._to_heads(q), self._to_heads(k), self._to_heads(v), options)
        return self._to_tokens(out, q)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._to_tokens(self.whole.convolve(self._to_heads(x), self._own_rows(weight)), x)

    def scan(self, inputs: ScanInputs) -> Tensor:
        own = ScanInputs(*map(self._to_heads, inputs.tensors))
        return self._to_tokens(self.whole.scan(own), inputs.v)

    def _to_heads(self, x: Tensor) -> Tensor:
        """Turns [own tokens, heads, ...] into [tokens, own heads, ...]."""
        return (
            _AllToAll.apply(self._split(x).transpose(0, 1), self.group)
            .transpose(0, 1)
            .flatten(0, 1)
        )

    def _to_tokens(self, x: Tensor, like: Tensor) -> Tensor:
        """Undoes `_to_heads`, which was given as many heads as `like` has."""
        by_rank = x.unflatten(0, (-1, self.group.size())).transpose(0, 1)
        return (
            _AllToAll.apply(by_rank, self.group).transpose(0, 1).flatten(1, 2)[:, : like.shape[1]]
        )

    def _own_rows(self, weight: Tensor) -> Tensor:
        return self._split(weight[None])[0, self.group.rank()]

    def _split(self, x: Tensor) -> Tensor:
        """Splits the second axis by rank. A recurrence's heads may need zeros added for that."""
        if spare := -x.shape[1] % self.group.size():
            x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare))
        return x.unflatten(1, (self.group.size(), -1))


class _AllToAll(torch.autograd.Function):
    """Sends row `r` to rank `r`, and stacks what arrives. It keeps nothing for its gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, received = group, rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllToAll.apply(grad, ctx.group), None
