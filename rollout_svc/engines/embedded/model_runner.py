"""Runs prefills and bursts of decode steps, with each sequence's state kept on the device."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.decode_attention import DecodeAttention
from paceline.kernels.varlen_attention import AttentionMetadata
from paceline.models import hf
from paceline.models.moe import Routers
from paceline.torch_utils.devices import to_device
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.embedded import cuda_graphs, sampler
from rollout_svc.engines.embedded.batch_state import BatchState
from rollout_svc.engines.embedded.sampler import SamplingPlan
from rollout_svc.engines.embedded.scheduler import Chunk, Sequence
from rollout_svc.engines.kv_budget import kv_cache_bytes


@dataclass(frozen=True)
class Burst:
    """Some decode steps that were launched, and whose results are on their way to the host."""

    sequences: list[Sequence]
    results: dict[str, Tensor]
    copied: torch.cuda.Event | None

    def wait(self) -> dict[str, np.ndarray]:
        """Returns each result as [sequences, steps, ...]. A finished row's tokens are -1."""
        if self.copied:
            self.copied.synchronize()
        count = len(self.sequences)
        return {name: value.numpy().swapaxes(0, 1)[:count] for name, value in self.results.items()}


@dataclass(frozen=True)
class _PrefillAttention:
    """Stores the keys of some chunks, and attends to all that their sequences have cached."""

    cache: Tensor
    new_slots: Tensor
    metadata: AttentionMetadata

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        keys, values = self.cache[layer].flatten(1, 2)
        keys[self.new_slots], values[self.new_slots] = k, v
        return self.metadata.attend(layer, q, keys, values, scale, window)


class _CacheProbe:
    """Finds the layers and the heads that a model's KV cache needs, by standing in for it."""

    def attend(self, layer: int, q: Tensor, k: Tensor, *_: Any, **__: Any) -> Tensor:
        self.layers, self.heads = layer + 1, k.shape[1:]
        return q


class ModelRunner:
    """Owns the KV cache, the sequences' state and the graphs: all that `sleep` frees."""

    def __init__(
        self, config: EngineConfig, model: Any, routers: Routers, max_running: int, burst: int
    ) -> None:
        self._spec, self._device, self._model, self._burst = (
            config.spec,
            config.device,
            model,
            burst,
        )
        self._routers = routers if config.reports_experts else None
        is_gpu = config.device.type == "cuda"
        self.page_size = 64 if is_gpu else 16
        pages_a_sequence = -(-config.spec.max_length // self.page_size)
        self._cache = self._empty_cache(config, max_running, pages_a_sequence)
        self.num_pages = self._cache.shape[2]
        self._state = BatchState(config.spec, config.device, max_running, pages_a_sequence)
        most_rows = cuda_graphs.padded_batch_size(max_running)
        self._slots = torch.full([most_rows], max_running, device=config.device)
        self._uniforms = torch.zeros(burst, most_rows, dtype=torch.float64, device=config.device)
        self._step_index = torch.zeros(1, dtype=torch.long, device=config.device)
        self._results: dict[tuple[int, SamplingPlan], dict[str, Tensor]] = {}
        self._graphs: dict[tuple[int, SamplingPlan], cuda_graphs.Step] = {}
        self._capturer: cuda_graphs.GraphCapturer | None = None

    def can_use_graphs(self) -> bool:
        step = functools.partial(self._decode_step, 8, SamplingPlan())
        return self._device.type == "cuda" and cuda_graphs.can_capture(step)

    def use_new_graphs(self) -> None:
        """Forgets any graphs. From now on, each kind of step is captured when it first runs."""
        self._graphs.clear()
        self._capturer = cuda_graphs.GraphCapturer(self._model)

    def capture_plain_graphs(self) -> None:
        """Captures the usual graphs ahead of time, largest first, so that they share the most."""
        sizes = {cuda_graphs.padded_batch_size(n) for n in range(1, self._state.idle_slot + 1)}
        for size in sorted(sizes, reverse=True):
            self._graph(size, SamplingPlan())

    def prefill(self, chunks: list[Chunk]) -> None:
        """Caches the keys of some chunks, and readies the sequences whose last chunk that was."""
        if work := [chunk for chunk in chunks if chunk.start < chunk.stop]:
            self._forward_chunks(work)
        ended = [chunk for chunk in chunks if chunk.is_last]
        # A group shares its prompt's whole pages, and each sample gets a copy of the last one.
        copies = [
            (chunk.sequences[0].pages[-1], sequence.pages[-1])
            for chunk in ended
            for sequence in chunk.sequences[1:]
            if chunk.stop % self.page_size
        ]
        if copies:
            sources, targets = to_device(np.array(copies).T, self._device)
            for layer in self._cache:
                layer[:, targets] = layer[:, sources]
        if ended:
            self._state.start(ended)

    def decode(self, sequences: list[Sequence], new_pages: dict[tuple[int, int], int]) -> Burst:
        """Launches a burst of steps. On a GPU it returns long before they have run."""
        requests = {sequence.sample.request for sequence in sequences}
        plan = SamplingPlan.of(requests, self._spec.vocab_size)
        size = cuda_graphs.padded_batch_size(len(sequences)) if self._capturer else len(sequences)
        step = self._graph(size, plan) if self._capturer else lambda: self._decode_step(size, plan)
        self._state.set_pages(new_pages)
        slots, uniforms = np.full(size, self._state.idle_slot), np.full((size, self._burst), -1.0)
        slots[: len(sequences)] = [sequence.slot for sequence in sequences]
        for row, sequence in zip(uniforms, sequences, strict=False):
            if sequence.sample.request.params.temperature:
                row[:] = [sequence.sample.rng.random() for _ in range(self._burst)]
        self._slots[:size] = to_device(slots, self._device)
        self._uniforms[:, :size] = to_device(uniforms, self._device).T
        self._step_index.zero_()
        for _ in range(self._burst):
            step()
        results = self._results[size, plan] if self._capturer else self._results.pop((size, plan))
        results = {name: value.to("cpu", non_blocking=True) for name, value in results.items()}
        copied = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return Burst(sequences, results, copied)

    def _decode_step(self, size: int, plan: SamplingPlan) -> None:
        """Runs the model, samples, checks for stops and advances: all that a graph holds."""
        state, slots, index = self._state, self._slots[:size], self._step_index
        is_live, positions = state.is_live[slots], state.positions[slots]
        attention = DecodeAttention(
            self._cache, state.block_tables[slots], (positions + 1) * is_live
        )
        rope_positions = positions + state.mrope_deltas[slots] if self._spec.vision else positions
        hidden = hf.hidden_states(self._model, state.tokens[slots], rope_positions, attention)
        logits = self._model.get_output_embeddings()(hidden)
        settings = state.temperatures[slots], state.top_k[slots], state.top_p[slots]
        found = sampler.sample(plan, logits, *settings, self._uniforms[index, :size][0])
        state.advance(slots, found["tokens"], is_live, positions)
        found["tokens"] = torch.where(is_live, found["tokens"], -1)
        if self._routers:
            found["experts"] = self._routers.chosen()
        results = self._results.setdefault((size, plan), {})
        for name, value in found.items():
            if name not in results:
                results[name] = value.new_empty(self._burst, *value.shape)
            results[name].index_copy_(0, index, value[None])
        index.add_(1).remainder_(self._burst)

    def _graph(self, size: int, plan: SamplingPlan) -> cuda_graphs.Step:
        if (size, plan) not in self._graphs:
            assert self._capturer
            self._slots.fill_(self._state.idle_slot)  # The warm-up must advance no sequence.
            step = functools.partial(self._decode_step, size, plan)
            self._graphs[size, plan] = self._capturer.capture(step)
        return self._graphs[size, plan]

    def _forward_chunks(self, chunks: list[Chunk]) -> None:
        device, in_page = self._device, np.arange(self.page_size)
        slots = [
            (np.array(c.sequences[0].pages)[:, None] * self.page_size + in_page).ravel()[: c.stop]
            for c in chunks
        ]
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        metadata = AttentionMetadata.over(slots, lengths, device)
        new_slots = np.concatenate([own[c.start :] for own, c in zip(slots, chunks, strict=True)])
        attention = _PrefillAttention(self._cache, to_device(new_slots, device), metadata)
        tokens = to_device(np.concatenate([c.tokens[c.start : c.stop] for c in chunks]), device)
        spans = [(c.request.prompt, c.request.images, c.start, c.stop) for c in chunks]
        mm_inputs = None
        if self._spec.vision and any(images for _, images, _, _ in spans):
            mm_inputs = self._spec.vision.multimodal_inputs(spans)
        hf.hidden_states(self._model, tokens, metadata.positions, attention, mm_inputs)
        if self._routers:
            chosen = np.split(
                self._routers.chosen().cpu().numpy(), [*itertools.accumulate(lengths)]
            )
            for chunk, experts in zip(chunks, chosen, strict=False):
                for sequence in chunk.sequences:
                    sequence.prompt_experts += experts.tobytes()

    def _empty_cache(self, config: EngineConfig, max_running: int, pages_a_sequence: int) -> Tensor:
        probe, zero = _CacheProbe(), torch.zeros(1, dtype=torch.long, device=self._device)
        hf.hidden_states(self._model, zero, zero, probe)
        token_bytes = probe.layers * 2 * probe.heads.numel() * self._spec.dtype.itemsize
        num_pages = (
            kv_cache_bytes(config, max_running, token_bytes) // token_bytes // self.page_size
        )
        shape = probe.layers, 2, max(num_pages, pages_a_sequence + 1), self.page_size, *probe.heads
        return torch.empty(shape, dtype=self._spec.dtype, device=self._device)
