"""Turns a payload into a verified version inside a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Literal, Protocol

import torch
from torch import Tensor

from paceline.distributed.worker_group import WorkerGroup
from paceline.errors import PacelineError
from paceline.models.memory import STAGE_DIVISOR
from paceline.models.weights import SharedWeights, Weights
from paceline.torch_utils.devices import total_memory
from paceline.types import Version
from paceline.v1 import refit_pb2
from refit.checksum import Checksum, bucket_sums, digest
from refit.flatten import unflatten, views
from refit.plan import Plan
from refit.stage_group import StageGroup
from refit.transports.base import Transfer
from refit.transports.ipc import IpcTransfer


class Swap(Protocol):
    def __call__(
        self,
        weights: Weights | StageGroup,
        version: Version | None,
        fetch: Callable[[], None] = ...,
        /,
    ) -> float:
        """Pauses the model, calls `fetch`, loads the weights and returns the pause in seconds.

        If `fetch` raises, the model goes on with its version. If the weights raise on the way, it
        must serve nothing until a later swap succeeds. The same holds after a swap with no version.
        """


def has_room_to_stage(size: int, device: torch.device) -> bool:
    return size <= total_memory(device) // STAGE_DIVISOR


class Receiver:
    """Verifies a version in a staging buffer, or else while it loads. Its methods block."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        swap: Swap,
        device: torch.device,
        workers: WorkerGroup | None = None,
    ) -> None:
        """`workers` are the replica's other ranks, each of which has attached a `Stage`."""
        self._shapes, self._swap, self._device = shapes, swap, device
        self._workers = workers or WorkerGroup()
        self._stages = StageGroup(device, self._workers)
        self._plan: Plan | None = None
        self._has_room = False
        self._staged: Version | None = None

    def prepare(self, plan: Plan, stage: Literal["auto", "always", "never"]) -> Version | None:
        """Checks the plan and makes room. Returns the version that a delta may be based on."""
        fits = has_room_to_stage(plan.share_size, self._device)
        has_room = stage == "always" or (stage == "auto" and fits)
        if (plan, has_room) != (self._plan, self._has_room):
            plan.check_covers(self._shapes)
            if plan.shares != self._workers.size:
                raise PacelineError(
                    f"the plan is for {plan.shares} ranks, not {self._workers.size}"
                )
            self._plan, self._staged = None, None
            self._stages.own.free()
            # Several ranks always stage, as a gather between two broadcasts could deadlock.
            if has_room or plan.shares > 1:
                self._stages.allocate(plan, on_host=not has_room)
            self._plan, self._has_room = plan, has_room
        return self._staged

    def forget_plan(self) -> None:
        """Makes the next `prepare` allocate anew, as another receiver has used the stages."""
        self._plan = None

    def receive(self, incarnation: str, start: refit_pb2.Start, transfer: Transfer) -> float:
        """Returns the pause in seconds, or raises and leaves the version uncommitted."""
        return self._load(incarnation, start, transfer, Version(incarnation, start.version))

    def _load(
        self, incarnation: str, start: refit_pb2.Start, transfer: Transfer, version: Version | None
    ) -> float:
        plan = self._plan
        assert plan
        is_delta, shares = start.HasField("base"), [list(share.parts) for share in start.shares]
        if is_delta and self._staged != Version(incarnation, start.base):
            raise PacelineError(f"the delta's base, version {start.base}, is not here")
        sizes = range(1 if is_delta else plan.share_size, plan.share_size + 1)
        if len(shares) != plan.shares or any(sum(parts) not in sizes for parts in shares):
            raise PacelineError("the payload's sizes do not fit the plan")
        if not self._has_room and plan.shares == 1:
            buckets = self._verified(
                transfer.buckets(0, shares[0], plan.bucket_size), start.checksum
            )
            return self._swap(unflatten(plan, buckets, self._device), version)

        def fetch() -> None:
            self._staged = None
            _verify(self._stages.fill(transfer, shares, is_delta), start.checksum)
            self._staged = version

        if self._stages.needs_pause(transfer):
            return self._swap(self._stages, version, fetch)
        fetch()
        return self._swap(self._stages if plan.shares > 1 else self._stages.own.views, version)

    def _verified(self, buckets: Iterable[Tensor], expected: str) -> Iterator[Tensor]:
        total = Checksum()
        for bucket in buckets:
            # It is copied, as the sender may overwrite shared memory between checksum and load.
            bucket = bucket.to(self._device, copy=True)
            total.update(bucket)
            yield bucket
        _verify(total.hexdigest(), expected)


class FrozenReceiver(Receiver):
    """Takes the frozen weights of a LoRA run. They are no version, so nothing is served on them."""

    _held: Version | None = None

    def holds(self, incarnation: str) -> bool:
        return self._held == Version(incarnation, 0)

    def prepare(self, plan: Plan, stage: Literal["auto", "always", "never"]) -> Version | None:
        """Returns the weights that it holds. It takes no room on the GPU, as nothing decodes."""
        plan.check_covers(self._shapes)
        self._offered = plan
        return self._held

    def receive(self, incarnation: str, start: refit_pb2.Start, transfer: Transfer) -> float:
        plan, self._held, self._plan = self._offered, None, None
        super().prepare(plan, "never")
        if isinstance(transfer, IpcTransfer) and plan.shares == 1:
            flat = transfer.mapped()
            _verify(digest(bucket_sums(plan, flat, self._device)), start.checksum)
            pause = self._swap(SharedWeights(views(plan, flat)), None)
        else:
            pause = self._load(incarnation, start, transfer, None)
        self._stages.own.free()  # The other ranks free theirs as they stage the adapters.
        self._held = Version(incarnation, 0)
        return pause


def _verify(found: str, expected: str) -> None:
    if found != expected:
        raise PacelineError(f"the weights have checksum {found}, not {expected}")
