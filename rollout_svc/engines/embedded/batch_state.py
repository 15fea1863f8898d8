"""Keeps on the device all that a decode step must know of each sequence."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.models.spec import ModelSpec
from paceline.torch_utils.compiling import fused_on_gpu
from paceline.torch_utils.devices import to_device
from rollout_svc.engines.embedded.sampler import filters
from rollout_svc.engines.embedded.scheduler import Chunk


class Rows(NamedTuple):
    """The inputs of one decode step, with a row for each of its sequences."""

    tokens: Tensor
    rope_positions: Tensor
    lengths: Tensor
    """Each sequence's length with its input token, or 0 if it is not live."""
    block_tables: Tensor
    temperatures: Tensor
    top_k: Tensor
    top_p: Tensor


class BatchState:
    """Tensors with a row for each slot. The last, `idle_slot`, pads a batch and is never live."""

    def __init__(self, spec: ModelSpec, device: torch.device, slots: int, pages: int) -> None:
        self._spec, self._device, self.idle_slot = spec, device, slots
        zeros = functools.partial(torch.zeros, slots + 1, dtype=torch.long, device=device)
        self.is_live = zeros(dtype=torch.bool)
        self.tokens = zeros()
        """The last token, which is the next step's input."""
        self.positions = zeros()
        """That token's index in its sequence."""
        self.mrope_deltas = zeros()
        """How far its rotary position is from that index, as images take fewer positions."""
        self.temperatures = zeros(dtype=torch.float32) + 1
        self.top_k = zeros() + spec.vocab_size
        self.top_p = zeros(dtype=torch.float32) + 1
        self.block_tables = zeros(pages)
        self._last_positions = zeros()
        self._stop_bits = zeros(-(-spec.vocab_size // 8), dtype=torch.uint8)

    def start(self, chunks: list[Chunk]) -> None:
        """Fills in the rows of the sequences whose prefill these chunks ended."""
        sequences = [sequence for chunk in chunks for sequence in chunk.sequences]
        slots = to_device(np.array([sequence.slot for sequence in sequences]), self._device)
        owners = [number for number, chunk in enumerate(chunks) for _ in chunk.sequences]
        owner_index = to_device(np.array(owners), self._device)
        rows = [self._row(chunk) for chunk in chunks]
        for name in rows[0]:
            tensor, values = getattr(self, name), np.array([row[name] for row in rows])
            tensor[slots] = to_device(values, self._device).to(tensor.dtype)[owner_index]

    def set_pages(self, new_pages: dict[tuple[int, int], int]) -> None:
        if new_pages:
            entries = np.array([(*where, page) for where, page in new_pages.items()])
            slots, indices, pages = to_device(entries, self._device).T
            self.block_tables[slots, indices] = pages

    @fused_on_gpu
    def read(self, slots: Tensor) -> Rows:
        positions = self.positions[slots]
        return Rows(
            tokens=self.tokens[slots],
            rope_positions=positions + self.mrope_deltas[slots],
            lengths=(positions + 1) * self.is_live[slots],
            block_tables=self.block_tables[slots],
            temperatures=self.temperatures[slots],
            top_k=self.top_k[slots],
            top_p=self.top_p[slots],
        )

    @fused_on_gpu
    def advance(self, slots: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Appends a token to each live row, and ends those that stop or reach their length.

        Returns the tokens, with -1 for the rows that were not live.
        """
        stops, is_live = (self._stop_bits[slots, tokens >> 3] >> (tokens & 7)) & 1, lengths > 0
        self.tokens[slots], self.positions[slots] = tokens, lengths
        self.is_live[slots] = is_live & (stops == 0) & (lengths < self._last_positions[slots])
        return tokens.where(is_live, -1)

    def _row(self, chunk: Chunk) -> dict[str, float | np.ndarray]:
        sequence, request, vision = chunk.sequences[0], chunk.request, self._spec.vision
        top_k, top_p = filters(request, self._spec.vocab_size)
        mrope_delta = 0
        if vision and request.images:
            mrope_delta = vision.mrope_deltas(request.prompt, request.images)[0, -1]
        return {
            "is_live": True,
            "tokens": (sequence.sample.tokens or request.prompt)[-1],
            "positions": chunk.stop,
            "mrope_deltas": mrope_delta,
            "temperatures": request.params.temperature or 1,
            "top_k": top_k,
            "top_p": top_p,
            "_last_positions": sequence.max_computed,
            "_stop_bits": _as_bits(request.stop_ids, self._spec.vocab_size),
        }


@functools.lru_cache(16)
def _as_bits(ids: frozenset[int], vocab_size: int) -> np.ndarray:
    return np.packbits(np.isin(np.arange(vocab_size), list(ids)), bitorder="little")
