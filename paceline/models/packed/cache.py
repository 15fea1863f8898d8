"""Keeps what a model remembers of its sequences: pages of keys and values, and recurrent states.

Layers are told apart by the order in which they run, so no architecture needs describing.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.attention import AttentionOptions
from paceline.kernels.convolution import convolve, convolve_step
from paceline.kernels.decode_attention import DecodeAttention
from paceline.kernels.scan import ScanInputs, scan
from paceline.kernels.scan_step import scan_step
from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models.packed.forward import hidden_states
from paceline.models.packed.mixers import keep_latents
from paceline.torch_utils.devices import to_device


def cache_latents(model: Any) -> None:
    """Makes a packed model's latent attention cache its latents, which are many times smaller.

    That bypasses `kv_b_proj`, so it is not done where that layer has an adapter.
    """
    for module in model.modules():
        is_plain = type(getattr(module, "kv_b_proj", None)) is torch.nn.Linear
        if hasattr(module, "expand_kv") and is_plain:
            module.expand_kv = keep_latents


class CacheLayout:
    """Finds what a packed model caches, by standing in for the batch of a single token."""

    def __init__(self, model: Any) -> None:
        self.tokens: list[tuple[Tensor, Tensor]] = []
        """One token's key and value, for each attention layer that has its own."""
        self.owners: list[int] = []
        """Each attention layer's index in `tokens`. Some reuse an earlier layer's keys."""
        self.states: list[Tensor] = []
        """One sequence's state, for each convolution and recurrence."""
        zero = torch.zeros(1, dtype=torch.long, device=model.device)
        hidden_states(model, zero, zero, self)
        self.token_bytes = sum(key.nbytes + value.nbytes for key, value in self.tokens)
        self.state_bytes = sum(state.nbytes for state in self.states)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        addresses = [(key.data_ptr(), value.data_ptr()) for key, value in [*self.tokens, (k, v)]]
        self.owners.append(addresses.index(addresses[-1]))
        if self.owners[-1] == len(self.tokens):
            self.tokens.append((k[0], v[0]))
        return q.new_zeros(*q.shape[:2], v.shape[2])

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        self.states.append(x.new_empty(weight.shape[1] - 1, x.shape[1], device="meta"))
        return x

    def scan(self, inputs: ScanInputs) -> Tensor:
        self.states.append(torch.empty(inputs.state_shape, dtype=torch.float32, device="meta"))
        return inputs.v


class ModelCache:
    """Holds pages that sequences may share, and a recurrent state in each sequence's slot."""

    def __init__(
        self, layout: CacheLayout, num_pages: int, page_size: int, slots: int, device: torch.device
    ) -> None:
        self.num_pages, self.page_size, self.device = num_pages, page_size, device
        self._distinct_pages = [
            (
                k.new_empty(num_pages, page_size, *k.shape),
                v.new_empty(num_pages, page_size, *v.shape),
            )
            for k, v in layout.tokens
        ]
        self.pages = [self._distinct_pages[owner] for owner in layout.owners]
        self.states = [one.new_zeros(slots, *one.shape, device=device) for one in layout.states]

    def copy_pages(self, pairs: list[tuple[int, int]]) -> None:
        """Copies the first page of each pair to the second."""
        self._copy([tensor for both in self._distinct_pages for tensor in both], pairs)

    def copy_states(self, pairs: list[tuple[int, int]]) -> None:
        self._copy(self.states, pairs)

    def clear_states(self, slots: list[int]) -> None:
        if slots and self.states:
            index = to_device(np.array(slots), self.device)
            for state in self.states:
                state.index_fill_(0, index, 0)

    def _copy(self, tensors: list[Tensor], pairs: list[tuple[int, int]]) -> None:
        if pairs and tensors:
            sources, targets = to_device(np.array(pairs).T, self.device)
            for tensor in tensors:
                tensor[targets] = tensor[sources]


class Span(NamedTuple):
    """The tokens from `start` to `stop` of a sequence, whose earlier ones are cached."""

    pages: list[int]
    slot: int
    start: int
    stop: int


class PrefillBatch:
    """One forward pass over spans of several sequences, which reads and extends their caches."""

    def __init__(self, cache: ModelCache, spans: list[Span]) -> None:
        self._pages, self._states = iter(cache.pages), iter(cache.states)
        size, device = cache.page_size, cache.device
        rows = [
            (np.array(s.pages)[:, None] * size + np.arange(size)).ravel()[: s.stop] for s in spans
        ]
        self.lengths = [span.stop - span.start for span in spans]
        self.metadata = AttentionMetadata.over(rows, self.lengths, device)
        new_rows = [own[span.start :] for own, span in zip(rows, spans, strict=True)]
        self._new_rows = to_device(np.concatenate(new_rows), device)
        self._slots = to_device(np.array([span.slot for span in spans]), device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = (tensor.flatten(0, 1) for tensor in next(self._pages))
        keys[self._new_rows], values[self._new_rows] = k, v
        return self.metadata.attend(q, keys, values, options)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        states, history = next(self._states), weight.shape[1] - 1
        parts = zip(states[self._slots], x.split(self.lengths), strict=True)
        rows = torch.cat([part for both in parts for part in both])
        out, ends = convolve(rows, weight), np.cumsum(np.add(self.lengths, history))
        states[self._slots] = torch.stack([rows[end - history : end] for end in ends])
        spans = zip(ends - history, self.lengths, strict=True)
        return torch.cat([out[stop - length : stop] for stop, length in spans])

    def scan(self, inputs: ScanInputs) -> Tensor:
        states = next(self._states)
        out, states[self._slots] = scan(inputs, self.lengths, states[self._slots])
        return out


class DecodeBatch:
    """One forward pass over the next token of each sequence. It reads nothing on the host."""

    def __init__(
        self, cache: ModelCache, slots: Tensor, block_tables: Tensor, lengths: Tensor
    ) -> None:
        self._pages, self._states, self._slots = iter(cache.pages), iter(cache.states), slots
        self._attention = DecodeAttention(cache.page_size, block_tables, lengths)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        return self._attention.attend(q, k, v, next(self._pages), options)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        states = next(self._states)
        out, states[self._slots] = convolve_step(x, weight, states[self._slots])
        return out

    def scan(self, inputs: ScanInputs) -> Tensor:
        return scan_step(inputs, next(self._states), self._slots)
