"""Runs prefills and bursts of decode steps, with each sequence's state kept on the device."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.models.head import logits_of
from paceline.models.moe import Routers
from paceline.models.packed.cache import DecodeBatch, ModelCache, PrefillBatch, Span
from paceline.models.packed.forward import hidden_states
from paceline.torch_utils.devices import HostCopy, to_device
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.embedded import cuda_graphs, sampler
from rollout_svc.engines.embedded.batch_state import BatchState
from rollout_svc.engines.embedded.sampler import SamplingPlan
from rollout_svc.engines.embedded.scheduler import Chunk, Sequence


@dataclass(frozen=True)
class Burst:
    """Some decode steps that were launched, and whose results are on their way to the host."""

    sequences: list[Sequence]
    results: HostCopy

    def wait(self) -> dict[str, np.ndarray]:
        """Returns each result as [sequences, steps, ...]. A finished row's tokens are -1."""
        count = len(self.sequences)
        return {name: value.swapaxes(0, 1)[:count] for name, value in self.results.wait().items()}


class ModelRunner:
    """Owns the KV cache, the sequences' state and the graphs: all that `sleep` frees."""

    def __init__(
        self,
        config: EngineConfig,
        model: Any,
        routers: Routers,
        cache: ModelCache,
        max_running: int,
        burst: int,
    ) -> None:
        self._spec, self._device = config.spec, config.device
        self._model, self._cache, self._burst = model, cache, burst
        self._routers = routers if config.reports_experts else None
        pages_a_sequence = -(-config.spec.max_length // cache.page_size)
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
        """Caches some chunks, and readies the sequences whose last chunk that was."""
        self._cache.clear_states([chunk.sequences[0].slot for chunk in chunks if not chunk.start])
        if work := [chunk for chunk in chunks if chunk.start < chunk.stop]:
            self._forward_chunks(work)
        ended = [chunk for chunk in chunks if chunk.is_last]
        # A group shares its prompt's whole pages. Each sample gets a copy of the last, and a state.
        forks = [(chunk, one) for chunk in ended for one in chunk.sequences[1:]]
        self._cache.copy_states([(chunk.sequences[0].slot, one.slot) for chunk, one in forks])
        self._cache.copy_pages([
            (chunk.sequences[0].pages[-1], one.pages[-1])
            for chunk, one in forks
            if chunk.stop % self._cache.page_size
        ])  # fmt: skip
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
        return Burst(sequences, HostCopy(results))

    def _decode_step(self, size: int, plan: SamplingPlan) -> None:
        """Runs the model, samples, checks for stops and advances: all that a graph holds."""
        slots, index = self._slots[:size], self._step_index
        rows = self._state.read(slots)
        batch = DecodeBatch(self._cache, slots, rows.block_tables, rows.lengths)
        hidden = hidden_states(self._model, rows.tokens, rows.rope_positions, batch)
        settings = rows.temperatures, rows.top_k, rows.top_p, self._uniforms[index, :size][0]
        found = sampler.sample(plan, logits_of(self._model, hidden), *settings)
        found["tokens"] = self._state.advance(slots, found["tokens"], rows.lengths)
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
        spans = [Span(c.sequences[0].pages, c.sequences[0].slot, c.start, c.stop) for c in chunks]
        batch = PrefillBatch(self._cache, spans)
        tokens = to_device(
            np.concatenate([c.tokens[c.start : c.stop] for c in chunks]), self._device
        )
        segments = [(c.request.prompt, c.request.images, c.start, c.stop) for c in chunks]
        mm_inputs = None
        if self._spec.vision and any(images for _, images, _, _ in segments):
            mm_inputs = self._spec.vision.multimodal_inputs(segments)
        hidden_states(self._model, tokens, batch.metadata.positions, batch, mm_inputs)
        if self._routers:
            chosen = np.split(self._routers.chosen().cpu().numpy(), np.cumsum(batch.lengths))
            for chunk, experts in zip(chunks, chosen, strict=False):
                for sequence in chunk.sequences:
                    sequence.prompt_experts += experts.tobytes()
