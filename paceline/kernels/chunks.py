"""Cuts sequences into the chunks of tokens in which a recurrence is computed."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.torch_utils.devices import to_device

_CHUNK = 64


class Chunks(NamedTuple):
    """Sequences in chunks: all first chunks, longest sequence first, then all second chunks."""

    tokens: Tensor
    """Each chunk's tokens, padded with -1."""
    places: Tensor
    """Each token's index in the flattened `tokens`."""
    order: Tensor
    """The sequences, longest first."""
    lengths: Tensor
    """How many chunks each of those has."""
    counts: list[int]
    """How many first chunks there are, how many second chunks, and so on."""
    offsets: Tensor
    """Where each of those runs of chunks begins."""


class ChunkUpdates(NamedTuple):
    """Each chunk turns a state S into `decays * S + keys.T @ (values + erasers @ S)`.

    `decays` is [chunks, heads] in float32, and the others are [chunks, heads, tokens, size].
    """

    keys: Tensor
    values: Tensor
    decays: Tensor
    erasers: Tensor | None = None


@functools.lru_cache(16)  # Every layer asks for the same.
@torch.inference_mode(False)
def chunks_of(lengths: tuple[int, ...], device: torch.device) -> Chunks:
    size = _CHUNK if device.type == "cuda" else min(_CHUNK, max(lengths))
    order, ends = np.argsort(np.negative(lengths), kind="stable"), np.cumsum(lengths)
    ends, starts = ends[order], (ends - lengths)[order]
    firsts = np.arange(0, max(lengths), size)[:, None] + starts
    steps, sequences = np.nonzero(firsts < ends)
    table = firsts[steps, sequences, None] + np.arange(size)
    table, counts = np.where(table < ends[sequences, None], table, -1), np.bincount(steps)
    return Chunks(
        tokens=to_device(table, device),
        places=to_device(table.ravel().argsort()[-sum(lengths) :], device),
        order=to_device(order, device),
        lengths=to_device(np.bincount(sequences), device),
        counts=counts.tolist(),
        offsets=to_device(counts.cumsum() - counts, device),
    )
