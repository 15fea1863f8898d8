"""Runs a recurrence over a prefix tree, reading each shared token once.

The tree is cut where it branches. Each run of tokens starts from the last state of the run before
it, and all the runs at one depth share a call.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.kernels.reorder import reorder
from paceline.kernels.scan import ScanInputs, scan
from paceline.torch_utils.devices import to_device


class _Level(NamedTuple):
    lengths: list[int]
    parents: Tensor
    """For each run, the index of the run before it, in the level above."""


class TreeScan:
    """Holds the order in which the runs of a flat batch are computed."""

    def __init__(self, lengths: Sequence[int], forks: Sequence[int], device: torch.device) -> None:
        """Takes each segment's length, and the token before its first, or -1 if there is none."""
        starts = [0, *itertools.accumulate(lengths)]
        cuts = sorted({*starts, *(fork + 1 for fork in forks)})
        fork_of = dict(zip(starts, forks, strict=False))
        levels: list[list[tuple[int, int, int]]] = []
        place = {-1: (-1, 0)}  # The depth and the index there of each run, by its last token.
        for start, stop in itertools.pairwise(cuts):
            depth, parent = place[fork_of.get(start, start - 1)]
            if depth + 1 == len(levels):
                levels.append([])
            place[stop - 1] = depth + 1, len(levels[depth + 1])
            levels[depth + 1].append((start, stop, parent))
        order = np.concatenate([np.arange(*run[:2]) for runs in levels for run in runs])
        self._order, self._inverse = to_device(order, device), to_device(order.argsort(), device)
        tables = [np.array(runs).T for runs in levels]
        self._levels = [_Level((b - a).tolist(), to_device(up, device)) for a, b, up in tables]

    def __call__(self, inputs: ScanInputs) -> Tensor:
        sizes, outs = [sum(level.lengths) for level in self._levels], []
        parts = [reorder(one, self._order, self._inverse).split(sizes) for one in inputs.tensors]
        states: Tensor | None = None
        for level, *tensors in zip(self._levels, *parts, strict=True):
            initial = None if states is None else states.index_select(0, level.parents)
            out, states = scan(ScanInputs(*tensors), level.lengths, initial)
            outs.append(out)
        return reorder(torch.cat(outs), self._inverse, self._order)
