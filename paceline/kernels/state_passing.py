"""Passes a recurrence's state along each sequence, a chunk of tokens at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.kernels.chunks import ChunkUpdates, Level


def pass_states(
    updates: ChunkUpdates, levels: Sequence[Level], states: Tensor
) -> tuple[Tensor, ...]:
    """Returns the state before each chunk, its `values + erasers @ S`, and the deepest level's
    last states."""
    sizes, results = [sum(level.counts) for level in levels], []
    parts = [part.split(sizes) for part in updates if part is not None]
    for level, *own in zip(levels, *parts, strict=True):
        first = states.index_select(0, level.parents)
        *result, states = _through_level(ChunkUpdates(*own), level, first)
        results.append(result)
    before, written = zip(*results, strict=True)
    return torch.cat(before), torch.cat(written), states


def _through_level(updates: ChunkUpdates, level: Level, states: Tensor) -> tuple[Tensor, ...]:
    if not states.is_cuda:
        return in_torch(updates, level, states)
    from paceline.kernels.state_passing_triton import in_triton  # A CPU may have no Triton.

    return in_triton(updates, level, states)


def in_torch(updates: ChunkUpdates, level: Level, states: Tensor) -> tuple[Tensor, ...]:
    state, before, written, finished = states[level.order], [], [], []
    steps = zip(*(part.split(level.counts) for part in updates if part is not None), strict=True)
    for keys, values, decays, *erasers in steps:
        finished.append(state[len(keys) :])
        before.append(state := state[: len(keys)])
        written.append(values + erasers[0] @ state if erasers else values)
        state = state * decays[..., None, None] + keys.mT @ written[-1]
    last = torch.cat([state, *reversed(finished)])[level.order.argsort()]
    return torch.cat(before), torch.cat(written), last
