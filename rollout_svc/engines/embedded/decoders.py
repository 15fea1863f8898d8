"""The embedded engine's forward passes and KV cache."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models import hf
from paceline.models.vision import Vision
from paceline.torch_utils.devices import to_device
from paceline.types import Ids
from rollout_svc.engines.base import Request, Sample


class KvPool:
    """A KV cache with one slot a token, which grows on demand. Slot 0 is zeros, for padding."""

    def __init__(self) -> None:
        self._size = 1
        self._free_slots: list[int] = []
        self._layers: dict[int, Tensor] = {}

    def allocate(self, count: int) -> Ids:
        if len(self._free_slots) < count:
            grown = 2 * (self._size + count)
            self._free_slots += range(self._size, grown)
            self._size = grown
        return np.array([self._free_slots.pop() for _ in range(count)], np.int32)

    def free(self, slots: Ids) -> None:
        self._free_slots += slots.tolist()

    def write(self, layer: int, slots: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Returns the layer's pool: [slots, 2, KV heads, head size]."""
        pool = self._layers.get(layer, k.new_zeros(0, 2, *k.shape[1:]))
        if len(pool) < self._size:
            pool = torch.cat([pool, pool.new_zeros(self._size - len(pool), *pool.shape[1:])])
            self._layers[layer] = pool
        return pool.index_copy_(0, slots, torch.stack([k, v], 1))


@dataclass
class _Prefill:
    pool: KvPool
    slots: Tensor
    metadata: AttentionMetadata

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        self.pool.write(layer, self.slots, k, v)
        return self.metadata.attend(layer, q, k, v, scale, window)


@dataclass
class _Decode:
    pool: KvPool
    slot_table: Tensor
    """It holds each sample's slots, left-padded so that the new one is last: [samples, longest]."""

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        slot_table = self.slot_table[:, -window:] if window else self.slot_table
        pool = self.pool.write(layer, slot_table[:, -1], k, v)
        past = pool.index_select(0, slot_table.flatten()).unflatten(0, slot_table.shape)
        keys, values = past.permute(2, 0, 3, 1, 4)
        # The query heads of one KV head take the place of a sequence of queries.
        queries = q.unflatten(1, (k.shape[1], -1))
        mask = (slot_table != 0)[:, None, None]
        out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
        return out.flatten(1, 2)


class PooledDecoder:
    """Runs one packed batch a step. The samples of a group share their prompt's KV slots."""

    def __init__(self, model: Any, vision: Vision | None = None) -> None:
        self._model, self._device, self._vision = model, model.device, vision
        self._mrope_deltas: dict[Request, int] = {}  # An image takes fewer positions than tokens.
        self.pool = KvPool()
        self._slots: dict[Sample, Ids] = {}

    def prefill(self, requests: list[Request]) -> Tensor:
        """Returns the logits that follow each prompt: [requests, vocabulary]."""
        lengths = [len(request.prompt) for request in requests]
        slots = [self.pool.allocate(length) for length in lengths]
        for request, prompt_slots in zip(requests, slots, strict=True):
            self._slots |= dict.fromkeys(request.samples, prompt_slots)
        metadata = AttentionMetadata.apart(lengths, self._device)
        batch = _Prefill(self.pool, to_device(np.concatenate(slots), self._device), metadata)
        tokens = to_device(np.concatenate([request.prompt for request in requests]), self._device)
        mm_inputs = None
        if self._vision and any(request.images for request in requests):
            spans = [(r.prompt, r.images, 0, len(r.prompt)) for r in requests]
            mm_inputs = self._vision.multimodal_inputs(spans)
            for r in requests:
                self._mrope_deltas[r] = self._vision.mrope_deltas(r.prompt, r.images)[0, -1]
        hidden = hf.hidden_states(self._model, tokens, metadata.positions, batch, mm_inputs)
        return self._model.get_output_embeddings()(hidden[metadata.cu_seqlens_q[1:] - 1])

    def decode(self, samples: list[Sample]) -> Tensor:
        """Returns the logits that follow each sample's last token: [samples, vocabulary]."""
        lengths = [len(self._slots[sample]) + 1 for sample in samples]
        table = np.zeros((len(samples), max(lengths)), np.int32)
        for row, sample, slot in zip(table, samples, self.pool.allocate(len(samples)), strict=True):
            self._slots[sample] = np.append(self._slots[sample], slot)
            row[-len(self._slots[sample]) :] = self._slots[sample]
        tokens = to_device(np.array([sample.tokens[-1] for sample in samples]), self._device)
        batch = _Decode(self.pool, to_device(table, self._device))
        positions = np.add(lengths, [self._mrope_deltas.get(s.request, 0) for s in samples]) - 1
        hidden = hf.hidden_states(self._model, tokens, to_device(positions, self._device), batch)
        return self._model.get_output_embeddings()(hidden)

    def release(self, sample: Sample) -> None:
        """Frees the KV cache of a sample that has finished or was cancelled."""
        slots, request = self._slots.pop(sample), sample.request
        is_last = not any(other in self._slots for other in request.samples)
        self.pool.free(slots if is_last else slots[len(request.prompt) :])
        if is_last:
            self._mrope_deltas.pop(request, None)


class PlainDecoder:
    """Runs one sequence at a time with the model's own cache: slow, but right for any model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._caches: dict[Sample, Any] = {}

    def prefill(self, requests: list[Request]) -> Tensor:
        rows = []
        for request in requests:
            logits, cache = self._forward(request.prompt, None)
            self._caches |= {sample: copy.deepcopy(cache) for sample in request.samples}
            rows.append(logits)
        return torch.stack(rows)

    def decode(self, samples: list[Sample]) -> Tensor:
        rows = []
        for sample in samples:
            cache = self._caches[sample]
            tokens = sample.request.prompt + sample.tokens if cache is None else sample.tokens[-1:]
            logits, self._caches[sample] = self._forward(tokens, cache)
            rows.append(logits)
        return torch.stack(rows)

    def release(self, sample: Sample) -> None:
        del self._caches[sample]

    def _forward(self, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        past = {} if cache is None else {"past_key_values": cache}
        out = self._model(torch.tensor([tokens], device=self._model.device), use_cache=True, **past)
        return out.logits[0, -1], out.get("past_key_values")
