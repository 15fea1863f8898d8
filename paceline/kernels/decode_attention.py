"""Stores one new token of each sequence in a paged KV cache, and attends to that cache."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from paceline.kernels.attention import AttentionOptions, masked_attention

Pages = tuple[Tensor, Tensor]
"""One layer's keys and values, each as [pages, page size, KV heads, head size]."""


@dataclass(frozen=True)
class DecodeAttention:
    """The attention of one decode step. On a GPU it reads nothing on the host."""

    page_size: int
    block_tables: Tensor
    """Each sequence's pages, as [sequences, most pages]. Page 0 belongs to no sequence."""
    lengths: Tensor
    """Each sequence's length with its new token, or 0 for a row that must change nothing."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, pages: Pages, options: AttentionOptions
    ) -> Tensor:
        """Returns [sequences, heads, value size]. k and v have KV heads in place of heads."""
        if not q.is_cuda:
            return self.in_torch(q, k, v, pages, options)
        from paceline.kernels.decode_attention_triton import attend  # A CPU may have no Triton.

        return attend(q, k, v, pages, self.block_tables, self.lengths, options)

    def in_torch(
        self, q: Tensor, k: Tensor, v: Tensor, pages: Pages, options: AttentionOptions
    ) -> Tensor:
        slots, past = self._slots[:, -options.window :] if options.window else self._slots, []
        for new, cache in zip((k, v), pages, strict=True):
            cache = cache.flatten(0, 1)
            cache[slots[:, -1]] = new
            cache[0] = 0  # Padding reads this slot, and a masked NaN would still spread.
            rows = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape)
            past.append(rows.transpose(1, 2))
        # The query heads of one KV head take the place of a sequence of queries.
        queries, mask = q.unflatten(1, (k.shape[1], -1)), (slots != 0)[:, None, None]
        return masked_attention(queries, past[0], past[1], mask, options).flatten(1, 2)

    @cached_property
    def _slots(self) -> Tensor:
        """Each token's index in the flattened pages, left-padded with 0: [sequences, longest]."""
        page_size, longest = self.page_size, max(int(self.lengths.max()), 1)
        positions = self.lengths[:, None] + torch.arange(-longest, 0, device=self.lengths.device)
        pages = self.block_tables.gather(1, positions.clamp(min=0) // page_size)
        return torch.where(positions >= 0, pages * page_size + positions % page_size, 0)
