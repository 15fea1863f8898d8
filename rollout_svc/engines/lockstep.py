"""One engine on several ranks. Each runs the same scheduler on the same calls, in one order."""

import dataclasses
import itertools
from typing import Any

import torch
import torch.distributed as dist

from paceline.distributed.worker import Calls
from paceline.distributed.worker_group import WorkerGroup
from paceline.images import Image
from paceline.models.hf import weight_shapes
from paceline.models.weights import Weights
from rollout_svc.engines.base import Engine, EngineConfig, Request, Sample

_WHOLE, _TORN = -1, -2  # In place of a tensor's number, they end a load.
_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64]


class Leader:
    """An `Engine`, on rank 0."""

    def __init__(self, own: Engine, workers: WorkerGroup, setup: EngineConfig) -> None:
        self.own, self._workers, self._device = own, workers, setup.device
        self.max_running = own.max_running
        self._tensors = {name: number for number, name in enumerate(weight_shapes(setup.spec))}
        self._numbers = itertools.count()
        self._requests: dict[Request, int] = {}

    def add(self, request: Request) -> None:
        self._requests[request] = number = next(self._numbers)
        fields = {field.name: getattr(request, field.name) for field in dataclasses.fields(request)}
        fields["images"] = [(image.height, image.width, image.rgb) for image in request.images]
        self._workers.tell("add", number, fields | {"stop_ids": [*request.stop_ids]})
        self.own.add(request)

    def cancel(self, request: Request) -> None:
        self._workers.tell("cancel", self._requests.pop(request))
        self.own.cancel(request)

    def step(self) -> list[Sample]:
        return self._forgetting(self._everywhere("step"))

    def drain(self) -> list[Sample]:
        return self._forgetting(self._everywhere("drain"))

    def sleep(self) -> None:
        asked = self._workers.ask_all("sleep")
        self.own.sleep()
        for answer in asked:
            self._workers.answer(answer)

    def wake(self) -> None:
        self._everywhere("wake")

    def load(self, weights: Weights) -> None:
        """Each tensor goes on to the other ranks as it arrives, and each keeps its own part."""
        is_open = True

        def relayed() -> Weights:
            nonlocal is_open
            for name, tensor in weights:
                tensor = tensor.to(self._device).contiguous()
                self._announce(self._tensors[name], _DTYPES.index(tensor.dtype))
                dist.broadcast(tensor, 0)
                yield name, tensor
            is_open = False
            self._announce(_WHOLE)

        self._workers.tell("load")
        with self._workers.surface_worker_errors():
            try:
                self.own.load(relayed())
            finally:
                if is_open:
                    self._announce(_TORN)

    def _announce(self, number: int, dtype: int = 0) -> None:
        dist.broadcast(torch.tensor([number, dtype], device=self._device), 0)

    def _everywhere(self, call: str) -> Any:
        self._workers.tell(call)
        with self._workers.surface_worker_errors():
            return getattr(self.own, call)()

    def _forgetting(self, samples: list[Sample]) -> list[Sample]:
        for request in _finished(samples):
            del self._requests[request]
        return samples


class _Torn(Exception):
    """Rank 0 got only a part of the weights. It decodes nothing until it has them all."""


class Follower:
    def __init__(self, own: Engine, setup: EngineConfig) -> None:
        self._own, self._device = own, setup.device
        self._shapes = list(weight_shapes(setup.spec).items())
        self._requests: dict[int, Request] = {}

    def calls(self) -> Calls:
        own = self._own
        calls = self.add, self.cancel, self.step, self.drain, self.load, own.sleep, own.wake
        return Calls({call.__name__: call for call in calls})

    def add(self, number: int, fields: dict[str, Any]) -> None:
        fields["images"] = tuple(Image.raw(*image) for image in fields["images"])
        fields["stop_ids"] = frozenset(fields["stop_ids"])
        self._requests[number] = Request(**fields)
        self._own.add(self._requests[number])

    def cancel(self, number: int) -> None:
        self._own.cancel(self._requests.pop(number))

    def step(self) -> None:
        self._forget(self._own.step())

    def drain(self) -> None:
        self._forget(self._own.drain())

    def load(self) -> None:
        try:
            self._own.load(self._arriving())
        except _Torn:
            return

    def _arriving(self) -> Weights:
        while True:
            dist.broadcast(header := torch.zeros(2, dtype=torch.long, device=self._device), 0)
            number, dtype = header.tolist()
            if number == _WHOLE:
                return
            if number == _TORN:
                raise _Torn
            name, shape = self._shapes[number]
            tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=self._device)
            dist.broadcast(tensor, 0)
            yield name, tensor

    def _forget(self, samples: list[Sample]) -> None:
        if done := _finished(samples):
            self._requests = {n: r for n, r in self._requests.items() if r not in done}


def _finished(samples: list[Sample]) -> set[Request]:
    return {s.request for s in samples if all(other.finish_reason for other in s.request.samples)}
