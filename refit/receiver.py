"""Turns a payload into a verified version inside a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.weights import Weights
from paceline.torch_utils.devices import side_stream, total_memory
from paceline.types import Version
from paceline.v1 import refit_pb2
from refit import delta
from refit.checksum import Checksum, checksum
from refit.flatten import unflatten, views
from refit.plan import Plan
from refit.transports.base import Transfer

Swap = Callable[[Weights, Version], float]
"""Pauses the model, loads all of the weights and returns the pause in seconds. If the weights
raise on the way, the model must serve nothing until a later swap succeeds."""

Stage = Literal["auto", "always", "never"]


def has_room_to_stage(size: int, device: torch.device) -> bool:
    return size <= total_memory(device) // 4


class Receiver:
    """Verifies a version in a staging buffer, or else while it loads. Its methods block."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], swap: Swap, device: torch.device
    ) -> None:
        self._shapes, self._swap, self._device = shapes, swap, device
        self._plan: Plan | None = None
        self._stage: Tensor | None = None
        self._staged_weights: Weights = []
        self._staged: Version | None = None

    def prepare(self, plan: Plan, stage: Stage) -> Version | None:
        """Checks the plan and makes room. Returns the version that a delta may be based on."""
        fits = has_room_to_stage(plan.size, self._device)
        staging = stage == "always" or (stage == "auto" and fits)
        if plan != self._plan or staging != (self._stage is not None):
            plan.check_covers(self._shapes)
            self._plan, self._stage, self._staged, self._staged_weights = None, None, None, []
            if staging:
                self._stage = torch.empty(plan.size, dtype=torch.uint8, device=self._device)
                self._staged_weights = views(plan, self._stage)
            self._plan = plan
        return self._staged

    def receive(self, incarnation: str, start: refit_pb2.Start, transfer: Transfer) -> float:
        """Returns the pause in seconds, or raises and leaves the version uncommitted."""
        plan, stage, version = self._plan, self._stage, Version(incarnation, start.version)
        assert plan
        is_delta = start.HasField("delta")
        if is_delta and self._staged != Version(incarnation, start.delta.base):
            raise PacelineError(f"the delta's base, version {start.delta.base}, is not here")
        if start.delta.size > plan.size:
            raise PacelineError("the delta is larger than the weights")
        buckets = transfer.buckets(start.delta.size if is_delta else plan.size, plan.bucket_size)
        if stage is None:
            arriving = unflatten(plan, self._verified(buckets, start.checksum), self._device)
            return self._swap(arriving, version)

        self._staged = None
        with side_stream(self._device, "receive"):
            if is_delta:
                payload = torch.empty(start.delta.size, dtype=torch.uint8, device=self._device)
                _fill(payload, buckets)
                delta.apply(stage, payload, plan.bucket_size)
            else:
                _fill(stage, buckets)
            _verify(checksum(plan, stage), start.checksum)
        self._staged = version
        return self._swap(self._staged_weights, version)

    def _verified(self, buckets: Iterable[Tensor], expected: str) -> Iterator[Tensor]:
        total = Checksum()
        for bucket in buckets:
            # It is copied, as the sender may overwrite shared memory between checksum and load.
            bucket = bucket.to(self._device, copy=True)
            total.update(bucket)
            yield bucket
        _verify(total.hexdigest(), expected)


def _fill(flat: Tensor, buckets: Iterable[Tensor]) -> None:
    start = 0
    for bucket in buckets:
        flat[start : start + len(bucket)] = bucket
        start += len(bucket)


def _verify(found: str, expected: str) -> None:
    if found != expected:
        raise PacelineError(f"the weights have checksum {found}, not {expected}")
