"""Cuts sequences, or a prefix tree of them, into the chunks in which a recurrence is computed.

A tree is first cut where it branches. Each run of tokens starts from the last state of the run
before it, so the runs at one depth can be computed together.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.torch_utils.devices import to_device

_CHUNK = 64


class Level(NamedTuple):
    """The chunks of the runs at one depth: all first ones, longest run first, then all second."""

    parents: Tensor
    """Where each run's first state lies: in the level above, or else among the given states."""
    order: Tensor
    """The runs, longest first."""
    lengths: Tensor
    """How many chunks each of those has."""
    counts: list[int]
    """How many first chunks there are, how many second chunks, and so on."""
    offsets: Tensor
    """Where the level's first chunks begin, where its second chunks do, and so on."""


class Chunks(NamedTuple):
    """A flat batch in chunks, one level after another."""

    tokens: Tensor
    """Each chunk's tokens, padded with -1."""
    places: Tensor
    """Each token's index in the flattened `tokens`."""
    levels: tuple[Level, ...]


class ChunkUpdates(NamedTuple):
    """Each chunk turns a state S into `decays * S + keys.T @ (values + erasers @ S)`.

    `decays` is [chunks, heads] in float32, and the others are [chunks, heads, tokens, size].
    """

    keys: Tensor
    values: Tensor
    decays: Tensor
    erasers: Tensor | None = None


class _Run(NamedTuple):
    start: int
    stop: int
    parent: int


@functools.lru_cache(16)  # Every layer asks for the same.
@torch.inference_mode(False)
def chunks_of(lengths: tuple[int, ...], forks: tuple[int, ...], device: torch.device) -> Chunks:
    """Takes each segment's length, and the token before its first, or -1 if there is none."""
    size = _CHUNK if device.type == "cuda" else min(_CHUNK, max(lengths))
    parts = [_cut_level(runs, size, device) for runs in _runs_by_depth(lengths, forks)]
    tables, levels = zip(*parts, strict=True)
    table = np.concatenate(tables)
    places = table.ravel().argsort()[-sum(lengths) :]
    return Chunks(to_device(table, device), to_device(places, device), levels)


def _runs_by_depth(lengths: tuple[int, ...], forks: tuple[int, ...]) -> list[list[_Run]]:
    starts = [0, *itertools.accumulate(lengths)]
    cuts = sorted({*starts, *(fork + 1 for fork in forks)})
    fork_of = dict(zip(starts, forks, strict=False))
    levels: list[list[_Run]] = [[]]
    place: dict[int, tuple[int, int]] = {}  # Each run's depth and index there, by its last token.
    for start, stop in itertools.pairwise(cuts):
        before = fork_of.get(start, start - 1)
        depth, parent = (-1, len(levels[0])) if before == -1 else place[before]
        if depth + 1 == len(levels):
            levels.append([])
        place[stop - 1] = depth + 1, len(levels[depth + 1])
        levels[depth + 1].append(_Run(start, stop, parent))
    return levels


def _cut_level(runs: list[_Run], size: int, device: torch.device) -> tuple[np.ndarray, Level]:
    """Returns the tokens of each chunk of one level, and that level."""
    starts, stops, parents = np.array(runs).T
    order = np.argsort(starts - stops, kind="stable")
    firsts = np.arange(0, max(stops - starts), size)[:, None] + starts[order]
    steps, ranks = np.nonzero(firsts < stops[order])
    table, counts = firsts[steps, ranks, None] + np.arange(size), np.bincount(steps)
    return np.where(table < stops[order][ranks, None], table, -1), Level(
        parents=to_device(parents, device),
        order=to_device(order, device),
        lengths=to_device(np.bincount(ranks), device),
        counts=counts.tolist(),
        offsets=to_device(counts.cumsum() - counts, device),
    )
