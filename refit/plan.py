"""Lays out a version's bytes in the same way for the sender and every receiver."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from paceline.distributed.socket_channel import make_sendable
from paceline.errors import PacelineError
from paceline.models.weights import Weights
from paceline.v1 import refit_pb2

TENSOR_ALIGNMENT = 256
BUCKET_ALIGNMENT = 1024
MAX_TURNS = 8
"""A share has at most this many parts, as each costs its receivers a process group."""


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def end(self) -> int:
        return self.offset + self.size

    def view(self, data: Tensor) -> Tensor:
        """Returns this tensor as a view of `data`, which holds exactly its bytes."""
        return data.view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class Part:
    """Names a run of whole buckets of a share, which one of the trainer's ranks keeps and sends."""

    rank: int
    share: int
    turn: int
    start: int
    size: int


@dataclass(frozen=True)
class Plan:
    """Says where each tensor lies in one flat buffer, and how that is cut into buckets.

    Each rank of a replica receives a share: its own slice of every bucket, so that one all-gather
    makes a bucket whole. A share is itself sent, summed and encoded in buckets of the same size.
    """

    entries: tuple[Entry, ...]
    size: int
    bucket_size: int
    shares: int = 1

    @classmethod
    def of(cls, weights: Weights, bucket_size: int, shares: int = 1) -> Self:
        entries, end = [], 0
        for name, tensor in weights:
            entries.append(Entry(name, tensor.dtype, tuple(tensor.shape), end))
            end = _round_up(entries[-1].end, TENSOR_ALIGNMENT)
        unit = BUCKET_ALIGNMENT * shares
        size = _round_up(max(end, 1), unit)
        return cls(tuple(entries), size, min(size, _round_up(bucket_size, unit)), shares)

    @property
    def share_size(self) -> int:
        return self.size // self.shares

    def parts(self, ranks: int) -> list[Part]:
        """Spreads the shares evenly over a trainer's ranks. Both are in ascending order."""
        turns = min(max(ranks // self.shares, 1), MAX_TURNS)
        each = _round_up(-(-self.share_size // turns), self.bucket_size)
        return [
            Part(
                (share * turns + turn) * ranks // (self.shares * turns),
                share,
                turn,
                turn * each,
                size,
            )
            for share in range(self.shares)
            for turn, size in enumerate(bucket_sizes(self.share_size, each))
        ]

    def check_covers(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises unless the plan has just these tensors, as engines accept a partial update."""
        offered = {entry.name: entry.shape for entry in self.entries}
        for name in sorted(offered.keys() | shapes.keys()):
            if name not in shapes:
                raise PacelineError(f"the model has no tensor {name}")
            if name not in offered:
                raise PacelineError(f"the plan lacks the tensor {name}")
            if offered[name] != shapes[name]:
                raise PacelineError(f"{name} has shape {offered[name]}, not {shapes[name]}")

    def to_proto(self) -> refit_pb2.Plan:
        plan = refit_pb2.Plan(size=self.size, bucket_size=self.bucket_size, shares=self.shares)
        for entry in self.entries:
            dtype = str(entry.dtype).removeprefix("torch.")
            plan.entries.add(name=entry.name, dtype=dtype, shape=entry.shape, offset=entry.offset)
        return plan

    @classmethod
    def from_proto(cls, message: refit_pb2.Plan) -> Self:
        entries, end = [], 0
        for item in message.entries:
            dtype = vars(torch).get(item.dtype)
            if not isinstance(dtype, torch.dtype) or item.offset != end:
                raise PacelineError(f"the plan's entry for {item.name} is malformed")
            entries.append(Entry(item.name, dtype, tuple(item.shape), item.offset))
            end = _round_up(entries[-1].end, TENSOR_ALIGNMENT)
        unit, bucket_size = BUCKET_ALIGNMENT * message.shares, message.bucket_size
        size = unit and _round_up(max(end, 1), unit)
        if message.size != size or not 0 < bucket_size <= size or bucket_size % unit:
            raise PacelineError("the plan's sizes are malformed")
        return cls(tuple(entries), size, bucket_size, message.shares)


make_sendable(Part)
make_sendable(
    Plan,
    lambda plan: {"proto": plan.to_proto().SerializeToString()},
    lambda fields: Plan.from_proto(refit_pb2.Plan.FromString(bytes(fields["proto"]))),
)


def bucket_sizes(size: int, bucket_size: int) -> list[int]:
    return [min(bucket_size, size - start) for start in range(0, size, bucket_size)]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
