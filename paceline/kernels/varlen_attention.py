"""Mixes the tokens of a flat batch, in which sequences that begin alike hold that part once.

Each sequence adds a segment: the tokens that no earlier one had. A segment gathers the keys and
values of its whole sequence, so it sees exactly what it would have seen alone. One variable-length
causal call does the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.kernels.attention import AttentionOptions, attend_block, attend_one
from paceline.kernels.convolution import convolve
from paceline.kernels.flash_attention import flash_attention, flash_takes
from paceline.kernels.scan import ScanInputs, scan_tree
from paceline.torch_utils.compiling import fused_on_gpu
from paceline.torch_utils.devices import to_device


@dataclass(frozen=True)
class AttentionMetadata:
    """Says which tokens of a flat batch attend to which."""

    positions: Tensor
    """Each token's position in its own sequence, as [tokens]."""
    key_index: Tensor
    """The tokens that each segment attends to, one segment after another, as [keys]."""
    query_lengths: list[int]
    key_lengths: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    forks: list[int]
    """For each segment, the key before its first query, or -1 if it shares nothing."""

    @classmethod
    def of(cls, paths: Sequence[np.ndarray], device: torch.device) -> Self:
        """Takes each sequence's indices in the batch. The tokens that it adds come next there."""
        keys, query_lengths, size = [], [], 0
        for path in paths:
            if (added := int(path[-1]) + 1 - size) > 0:
                keys.append(path)
                query_lengths.append(added)
                size += added
        return cls.over(keys, query_lengths, device)

    @classmethod
    def over(
        cls, keys: Sequence[np.ndarray], query_lengths: list[int], device: torch.device
    ) -> Self:
        """Takes each segment's indices among the keys, of which the last are its queries' own."""
        key_lengths = [len(own) for own in keys]
        positions = [np.arange(k - q, k) for q, k in zip(query_lengths, key_lengths, strict=True)]
        return cls(
            positions=to_device(np.concatenate(positions), device),
            key_index=to_device(np.concatenate(keys), device),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            cu_seqlens_q=to_device(np.cumsum([0, *query_lengths]), device).int(),
            cu_seqlens_k=to_device(np.cumsum([0, *key_lengths]), device).int(),
            forks=[
                int(own[-q - 1]) if q < len(own) else -1
                for own, q in zip(keys, query_lengths, strict=True)
            ],
        )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        """Returns [tokens, heads, value size]. k and v have KV heads in place of heads."""
        k, v = gather(k, self.key_index), gather(v, self.key_index)
        if flash_takes(q, v, options):
            longest = max(self.query_lengths), max(self.key_lengths)
            lengths = self.cu_seqlens_q, self.cu_seqlens_k, *longest
            out = flash_attention(q, k, v, lengths, options)
        else:
            keys, values = k.split(self.key_lengths), v.split(self.key_lengths)
            segments = zip(q.split(self.query_lengths), keys, values, strict=True)
            out = torch.cat([attend_one(*qkv, options) for qkv in segments])
        if options.bidirectional_spans:
            out, ends = out.clone(), np.cumsum(self.query_lengths)
            for start, stop in options.bidirectional_spans:
                segment = int(ends.searchsorted(stop))
                seen = self.key_lengths[segment] - (int(ends[segment]) - stop)
                first = sum(self.key_lengths[:segment])
                past = k[first : first + seen], v[first : first + seen]
                out[start:stop] = attend_block(q[start:stop], *past, options, is_bidirectional=True)
        return out

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """Convolves [tokens, channels] with [channels, width], each sequence on its own."""
        if (history := weight.shape[1] - 1) not in self._windows:
            self._windows[history] = self._with_history(history)
        return _convolve_rows(x, weight, *self._windows[history])

    def scan(self, inputs: ScanInputs) -> Tensor:
        """Runs a recurrence along each sequence, and returns [tokens, heads, value size]."""
        return scan_tree(inputs, self.query_lengths, self.forks)

    @cached_property
    def _windows(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {}

    def _with_history(self, history: int) -> tuple[Tensor, Tensor]:
        """Returns the segments' tokens, each segment after the `history` tokens before it, and
        where each token's convolution then begins. An index past the batch stands for zeros."""
        windows, outputs, size, first = [], [], 0, 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            positions = np.arange(keys - queries - history, keys)
            windows.append(np.where(positions < 0, -1, first + positions))
            outputs.append(size + np.arange(queries))
            size, first = size + len(positions), first + keys
        keys_then_zeros = F.pad(self.key_index, (0, 1), value=len(self.positions))
        index = keys_then_zeros[to_device(np.concatenate(windows), self.positions.device)]
        return index, to_device(np.concatenate(outputs), self.positions.device)


@fused_on_gpu
def _convolve_rows(x: Tensor, weight: Tensor, index: Tensor, outputs: Tensor) -> Tensor:
    return convolve(gather(F.pad(x, (0, 0, 0, 1)), index), weight).index_select(0, outputs)


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """Selects rows in float32: bfloat16 could not sum the gradients of hundreds of uses of one."""
    return (rows.float() if rows.requires_grad else rows).index_select(0, index).to(rows.dtype)
