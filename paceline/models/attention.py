"""Attention over packed groups, in which each prompt is stored and computed once.

A pack is one run of tokens: a prompt, its branches, the next prompt, its branches, and so on.
A branch attends to its prompt and to itself, so it sees exactly what it would have seen alone.
Each branch gathers its keys and values, and one variable-length causal call does the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    positions: Tensor
    """[tokens]: each token's position in its own sequence."""
    key_index: Tensor
    """[keys]: for each segment in turn, the tokens that it attends to."""
    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor
    key_offsets: Tensor

    @classmethod
    def of(cls, trees: Sequence[tuple[int, Sequence[int]]], device: torch.device) -> Self:
        """`trees` holds the length of each prompt, and the lengths of its branches."""
        positions, keys, start = [], [], 0
        for prompt_length, branch_lengths in trees:
            prompt = np.arange(start, start + prompt_length)
            positions.append(prompt - start)
            keys.append(prompt)
            start += prompt_length
            for length in filter(None, branch_lengths):
                positions.append(np.arange(prompt_length, prompt_length + length))
                keys.append(np.concatenate([prompt, np.arange(start, start + length)]))
                start += length
        query_lengths, key_lengths = [len(p) for p in positions], [len(k) for k in keys]
        return cls(
            positions=torch.tensor(np.concatenate(positions), device=device),
            key_index=torch.tensor(np.concatenate(keys), device=device),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            query_offsets=torch.tensor(np.cumsum([0, *query_lengths]), device=device).int(),
            key_offsets=torch.tensor(np.cumsum([0, *key_lengths]), device=device).int(),
        )

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """q: [tokens, heads, head size]; k and v: [tokens, KV heads, head size]. Returns as q."""
        k, v = k.index_select(0, self.key_index), v.index_select(0, self.key_index)
        if _flash_takes(q):
            # Where a segment has more keys than queries, flash aligns the mask to the last key.
            return torch.ops.aten._flash_attention_forward(
                q, k, v, self.query_offsets, self.key_offsets,
                max(self.query_lengths), max(self.key_lengths),
                dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale,
                window_size_left=window - 1 if window else None,
                window_size_right=0 if window else None,
            )[0]  # fmt: skip
        segments = q.split(self.query_lengths), k.split(self.key_lengths), v.split(self.key_lengths)
        return torch.cat([_attend_one(*qkv, scale, window) for qkv in zip(*segments, strict=True)])


def _flash_takes(q: Tensor) -> bool:
    fits = q.is_cuda and q.dtype != torch.float32 and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    return fits and torch.cuda.get_device_capability(q.device)[0] >= 8


def _attend_one(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    past = len(k) - len(q)
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(past)
    if window:
        mask = mask.triu(past - window + 1)
    q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)
