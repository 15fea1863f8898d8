"""Stores the blocks of a learner's state as safetensors, from which any other blocks are read.

`torch.distributed.checkpoint` would need collectives beside training's, and unpickles its index.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from paceline import storage
from paceline.errors import PacelineError
from paceline.models.blocks import Block
from paceline.models.saving import save_tensors

Written = tuple[dict[str, str], dict[str, int]]
"""The file of each key, and the CRC of each file."""

STEM = "state"


def key_of(block: Block) -> str:
    """Returns the tensor's name if the block is all of it, and else such as `name[8:16,0:64]`."""
    if block.values.shape == block.shape:
        return block.name
    return f"{block.name}[{','.join(f'{axis.start}:{axis.stop}' for axis in block.where)}]"


def write_files(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> Written:
    with storage.writing(folder):
        file_of = save_tensors(folder, tensors, stem)
        paths = [folder / name for name in set(file_of.values())]
        for path in paths:
            storage.fsync(path)
        return file_of, {path.name: storage.crc(path) for path in paths}


class StateFiles:
    """Reads a checkpoint's tensors. It maps only the files that hold what is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder, whole = folder, f"{STEM}.safetensors"
        self._open: Any = functools.cache(lambda file: safetensors.safe_open(folder / file, "pt"))
        if (index := folder / f"{whole}.index.json").exists():
            self._file_of = json.loads(index.read_bytes())["weight_map"]
        else:
            self._file_of = dict.fromkeys(self._open(whole).keys(), whole)
        self._keys = defaultdict[str, list[str]](list)
        for key in self._file_of:
            self._keys[key.partition("[")[0]].append(key)
        self.names = set(self._keys)

    @property
    def weight_names(self) -> set[str]:
        """The names of the trained tensors, without their slot."""
        return {name.removeprefix("weights/") for name in self.names if name.startswith("weights/")}

    def read(self, name: str) -> Tensor:
        """Returns a whole tensor."""
        if name in self._file_of:
            return self._stored(name)
        self.fill(whole := Block.whole(name, torch.empty(_extent(self._boxes(name)))))
        return whole.values

    def fill(self, block: Block) -> None:
        """Copies the stored values into a block."""
        boxes, wanted, filled = self._boxes(block.name), block.where, 0
        if _extent(boxes) != block.shape:
            raise PacelineError(f"{self._folder} holds {block.name} in another shape")
        for key, box in boxes.items():
            pairs = zip(box, wanted, strict=True)
            shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]
            if all(axis.start < axis.stop for axis in shared):
                part = block.values[_relative(shared, wanted)]
                filled += part.copy_(self._stored(key)[_relative(shared, box)]).numel()
        if filled != block.values.numel():
            raise PacelineError(f"{self._folder} lacks a part of {block.name}")

    def _boxes(self, name: str) -> dict[str, tuple[slice, ...]]:
        """Returns where each stored block of a tensor lies in it, by its key."""
        if name not in self.names:
            raise PacelineError(f"the weights in {self._folder} lack {name}")
        if name in self._file_of:
            return {name: Block.whole(name, self._stored(name)).where}
        axes = {key: key[len(name) + 1 : -1].split(",") for key in self._keys[name]}
        return {key: tuple(slice(*map(int, a.split(":"))) for a in axes[key]) for key in axes}

    def _stored(self, key: str) -> Tensor:
        return self._open(self._file_of[key]).get_tensor(key)


def _extent(boxes: dict[str, tuple[slice, ...]]) -> tuple[int, ...]:
    return tuple(max(one.stop for one in axis) for axis in zip(*boxes.values(), strict=True))


def _relative(inner: Iterable[slice], outer: Iterable[slice]) -> tuple[slice, ...]:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)
