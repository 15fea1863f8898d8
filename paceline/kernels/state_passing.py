"""Passes a recurrence's state along each sequence, a chunk of tokens at a time."""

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


def pass_states(updates: ChunkUpdates, chunks: Chunks, states: Tensor) -> tuple[Tensor, ...]:
    """Returns the state before each chunk, its `values + erasers @ S`, and the last states."""
    if not states.is_cuda:
        return in_torch(updates, chunks, states)
    from paceline.kernels.state_passing_triton import pass_states  # A CPU may have no Triton.

    return pass_states(updates, chunks, states)


def in_torch(updates: ChunkUpdates, chunks: Chunks, states: Tensor) -> tuple[Tensor, ...]:
    state, before, written, finished = states[chunks.order], [], [], []
    steps = zip(*(part.split(chunks.counts) for part in updates if part is not None), strict=True)
    for keys, values, decays, *erasers in steps:
        finished.append(state[len(keys) :])
        before.append(state := state[: len(keys)])
        written.append(values + erasers[0] @ state if erasers else values)
        state = state * decays[..., None, None] + keys.mT @ written[-1]
    last = torch.cat([state, *reversed(finished)])[chunks.order.argsort()]
    return torch.cat(before), torch.cat(written), last
