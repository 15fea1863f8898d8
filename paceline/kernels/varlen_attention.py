"""Attention over a flat batch of tokens, in which sequences that begin alike hold that part once.

Each sequence adds a segment: the tokens that no earlier one had. A segment gathers the keys and
values of its whole sequence, so it sees exactly what it would have seen alone. One variable-length
causal call does the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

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
        )

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Returns [tokens, heads, head size], as q is. k and v have KV heads in place of heads."""
        k, v = gather(k, self.key_index), gather(v, self.key_index)
        if _flash_takes(q):
            # Where a segment has more keys than queries, flash aligns the mask to the last key.
            return torch.ops.aten._flash_attention_forward(
                q, k, v, self.cu_seqlens_q, self.cu_seqlens_k,
                max(self.query_lengths), max(self.key_lengths),
                dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale,
                window_size_left=window - 1 if window else None,
                window_size_right=0 if window else None,
            )[0]  # fmt: skip
        segments = q.split(self.query_lengths), k.split(self.key_lengths), v.split(self.key_lengths)
        return torch.cat([attend_one(*qkv, scale, window) for qkv in zip(*segments, strict=True)])


def gather(rows: Tensor, index: Tensor) -> Tensor:
    """Selects rows in float32: bfloat16 could not sum the gradients of hundreds of uses of one."""
    return (rows.float() if rows.requires_grad else rows).index_select(0, index).to(rows.dtype)


def _flash_takes(q: Tensor) -> bool:
    fits = q.is_cuda and q.dtype != torch.float32 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(q.device)[0] >= 8


def attend_one(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Attends the last queries of one sequence to its keys, all as [tokens, heads, head size]."""
    past = len(k) - len(q)
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(past)
    if window:
        mask = mask.triu(past - window + 1)
    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)
