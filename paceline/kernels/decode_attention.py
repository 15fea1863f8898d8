"""Stores one new token of each sequence in a paged KV cache, and attends to that cache."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class DecodeAttention:
    """The attention of one decode step. On a GPU it reads nothing on the host."""

    cache: Tensor
    """The keys and values, as [layers, 2, pages, page size, KV heads, head size]."""
    block_tables: Tensor
    """Each sequence's pages, as [sequences, most pages]. Page 0 belongs to no sequence."""
    lengths: Tensor
    """Each sequence's length with its new token, or 0 for a row that must change nothing."""

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """Returns [sequences, heads, head size], as q is. k and v have KV heads in their place."""
        scale = scale or q.shape[-1] ** -0.5
        if not q.is_cuda:
            return self.in_torch(layer, q, k, v, scale, window)
        from paceline.kernels.decode_attention_triton import attend  # A CPU may have no Triton.

        return attend(q, k, v, self.cache[layer], self.block_tables, self.lengths, scale, window)

    def in_torch(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None
    ) -> Tensor:
        slots = self._slots[:, -window:] if window else self._slots
        keys, values = self.cache[layer].flatten(1, 2)
        keys[slots[:, -1]], values[slots[:, -1]] = k, v
        keys[0] = values[0] = 0  # Padding reads this slot, and a masked NaN would still spread.
        past = [
            t.index_select(0, slots.flatten()).unflatten(0, slots.shape) for t in (keys, values)
        ]
        # The query heads of one KV head take the place of a sequence of queries.
        queries, mask = q.unflatten(1, (k.shape[1], -1)), (slots != 0)[:, None, None]
        keys, values = (t.transpose(1, 2) for t in past)
        return F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale).flatten(
            1, 2
        )

    @cached_property
    def _slots(self) -> Tensor:
        """Each token's index in the flattened pages, left-padded with 0: [sequences, longest]."""
        page_size, longest = self.cache.shape[3], max(int(self.lengths.max()), 1)
        positions = self.lengths[:, None] + torch.arange(-longest, 0, device=self.lengths.device)
        pages = self.block_tables.gather(1, positions.clamp(min=0) // page_size)
        return torch.where(positions >= 0, pages * page_size + positions % page_size, 0)
