"""Passes a recurrence's state along each sequence, a chunk of tokens at a time."""

import torch
from torch import Tensor

from paceline.kernels.chunks import Chunks, ChunkUpdates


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
