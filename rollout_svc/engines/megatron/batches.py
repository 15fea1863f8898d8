"""Lets Transformers' layers mix the tokens of one engine step, over Megatron's KV caches.

Layers are told apart by the order in which they run.
"""

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.kernels.attention import AttentionOptions, masked_attention
from paceline.kernels.convolution import convolve, convolve_step
from paceline.kernels.paged_attention import Pages, paged_attention
from paceline.kernels.scan import ScanInputs, scan
from paceline.kernels.scan_step import scan_step
from paceline.kernels.varlen_attention import AttentionMetadata


class _RecurrentBatch:
    """Has one token of each sequence that decodes, and then whole prompts of `lengths`."""

    def __init__(self, states: list[Tensor], slots: Tensor, lengths: list[int]) -> None:
        self._states, self._lengths = iter(states), lengths
        self._decoding, self._starting = slots.split([len(slots) - len(lengths), len(lengths)])
        self._decoded = slice(len(self._decoding))
        self._prompts = slice(len(self._decoding), len(self._decoding) + sum(lengths))

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        states, out, history = next(self._states), torch.zeros_like(x), weight.shape[1] - 1
        if len(slots := self._decoding):
            tokens = x[self._decoded]
            out[self._decoded], states[slots] = convolve_step(tokens, weight, states[slots])
        if self._lengths:
            rows = x[self._prompts].split(self._lengths)
            prompts = [F.pad(one, (0, 0, history, 0)) for one in rows]
            out[self._prompts] = torch.cat([convolve(one, weight) for one in prompts])
            states[self._starting] = torch.stack([one[-history:] for one in prompts])
        return out

    def scan(self, inputs: ScanInputs) -> Tensor:
        states, out = next(self._states), torch.zeros_like(inputs.v)
        if len(self._decoding):
            tokens = ScanInputs(*(tensor[self._decoded] for tensor in inputs.tensors))
            out[self._decoded] = scan_step(tokens, states, self._decoding)
        if self._lengths:
            prompts = ScanInputs(*(tensor[self._prompts] for tensor in inputs.tensors))
            out[self._prompts], states[self._starting] = scan(prompts, self._lengths)
        return out


class DynamicBatch(_RecurrentBatch):
    """One step of the dynamic engine. If it only decodes, it reads nothing on the host."""

    def __init__(self, states: list[Tensor], context: Any, hidden: Tensor) -> None:
        self._context, self._layers = context, itertools.count(1)
        self.positions = context.gpu_view.token_to_pos_ids[: len(hidden)]
        if states:
            slots, lengths = _state_slots(context)
            # Rows that pad the batch have slot -1, which makes them share the spare last one.
            super().__init__(states, slots.long() % len(states[0]), lengths)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        context, layer = self._context, next(self._layers)
        context.append_key_value_cache(layer, k[:, None].contiguous(), v[:, None].contiguous())
        keys, values, table = context.key_value_cache(layer)
        (offsets, most), lengths = context.cu_query_lengths(), context.cu_kv_lengths()[1]
        return paged_attention(q, keys, values, Pages(offsets, lengths, table, int(most)), options)


def _state_slots(context: Any) -> tuple[Tensor, list[int]]:
    """Returns the slot of each sequence, and the lengths of the last ones, which are prompts."""
    metadata, decoding = context.mamba_metadata, context.padded_batch_dimensions.decode_req_count
    slots = [metadata.batch_indices_decode] if decoding else []
    if context.is_decode_only():
        return slots[0], []
    lengths = np.diff(metadata.cu_seqlens_list).tolist()
    return torch.cat([*slots, metadata.batch_indices_prefill[: len(lengths)]]), lengths


class StaticBatch(_RecurrentBatch):
    """One step of the static engine: the first tokens of all rows, or the next one of each."""

    def __init__(self, states: list[Tensor], context: Any, hidden: Tensor) -> None:
        self._context, self._layers = context, itertools.count(1)
        (length, self._rows, _), self._start = hidden.shape, context.sequence_len_offset
        rows = torch.arange(self._rows, device=hidden.device)
        super().__init__(states, rows, [] if self._start else [length] * self._rows)
        self.positions = torch.arange(length, device=hidden.device).repeat(self._rows) + self._start
        if not self._start:
            paths = np.arange(self._rows * length).reshape(self._rows, length)
            self._prefill = AttentionMetadata.of(list(paths), hidden.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        context, layer, stop = self._context, next(self._layers), self._start + len(q) // self._rows
        memory = context.key_value_memory_dict
        if layer not in memory:
            shape = context.max_batch_size, context.max_sequence_length
            memory[layer] = [t.new_empty(*shape, *t.shape[1:]) for t in (k, v)]
        caches = [cache[: self._rows, :stop] for cache in memory[layer]]
        for cache, new in zip(caches, (k, v), strict=True):
            cache[:, self._start :] = new.unflatten(0, (self._rows, -1))
        if not self._start:
            return self._prefill.attend(q, k, v, options)
        keys, values = (cache[:, -(options.window or stop) :].transpose(1, 2) for cache in caches)
        # The heads that share a KV head stand in for its queries, so no key is repeated.
        grouped = q.unflatten(1, (k.shape[1], -1))
        mask = q.new_ones(1, keys.shape[2], dtype=torch.bool)
        return masked_attention(grouped, keys, values, mask, options).flatten(1, 2)
