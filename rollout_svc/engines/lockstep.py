"""Runs one engine on several ranks, whose schedulers all get the same calls in the same order."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from paceline.distributed.socket_channel import make_sendable
from paceline.distributed.worker import attach, remote
from paceline.distributed.worker_group import WorkerGroup
from paceline.models.hf import weight_shapes
from paceline.models.weights import Weights
from refit.stage import Stage
from refit.stage_group import StageGroup
from rollout_svc.engines.base import Engine, EngineConfig, Request, Sample, StepOutput
from rollout_svc.engines.sampling_params import SamplingParams

_COMPLETE, _ABORTED = -1, -2  # Sent in place of a tensor's index, they end a weight update.
_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64]

make_sendable(Request)
make_sendable(SamplingParams)


def _shapes(config: EngineConfig) -> dict[str, tuple[int, ...]]:
    return weight_shapes(config.spec) | (config.adapters.shapes if config.adapters else {})


class Leader:
    """The `Engine` of rank 0, which repeats each call on the other ranks.

    They know a request by its `id` here, which is unique as the caller holds it until it ends.
    """

    def __init__(self, engine: Engine, workers: WorkerGroup, config: EngineConfig) -> None:
        self._engine, self._workers, self._device = engine, workers, config.device
        self.max_running = engine.max_running
        self._tensor_indices = {name: i for i, name in enumerate(_shapes(config))}

    def add(self, request: Request) -> None:
        self._workers.broadcast(Follower.add, id(request), request)
        self._engine.add(request)

    def cancel(self, samples: list[Sample]) -> None:
        request = samples[0].request
        self._workers.broadcast(
            Follower.cancel, id(request), [*map(request.samples.index, samples)]
        )
        self._engine.cancel(samples)

    def step(self) -> StepOutput:
        self._workers.broadcast(Follower.step)
        with self._workers.surface_worker_errors():
            return self._engine.step()

    def drain(self) -> Iterator[StepOutput]:
        self._workers.broadcast(Follower.drain)
        with self._workers.surface_worker_errors():
            yield from self._engine.drain()

    def sleep(self) -> None:
        others = range(1, self._workers.size)
        pending = [self._workers.call(rank, Follower.sleep) for rank in others]
        self._engine.sleep()
        for call in pending:
            self._workers.result(call)

    def wake(self) -> None:
        self._workers.broadcast(Follower.wake)
        with self._workers.surface_worker_errors():
            self._engine.wake()

    def load_staged(self, stages: StageGroup) -> None:
        stages.load(self._engine.update_weights)

    def update_weights(self, weights: Weights) -> None:
        """Broadcasts weights that rank 0 has read from files. Each rank keeps its own shard."""
        is_open = True

        def relayed() -> Weights:
            nonlocal is_open
            for name, tensor in weights:
                tensor = tensor.to(self._device).contiguous()
                self._announce(self._tensor_indices[name], _DTYPES.index(tensor.dtype))
                dist.broadcast(tensor, 0)
                yield name, tensor
            is_open = False
            self._announce(_COMPLETE)

        self._workers.broadcast(Follower.update_weights)
        with self._workers.surface_worker_errors():
            try:
                self._engine.update_weights(relayed())
            finally:
                if is_open:
                    self._announce(_ABORTED)

    def _announce(self, index: int, dtype: int = 0) -> None:
        dist.broadcast(torch.tensor([index, dtype], device=self._device), 0)


class _UpdateAborted(Exception):
    """Rank 0 got only a part of the weights. It decodes nothing until it has them all."""


class Follower:
    """The engine of a rank other than 0, which makes the calls that the `Leader` sends."""

    def __init__(self, engine: Engine, config: EngineConfig) -> None:
        self._engine, self._device = engine, config.device
        self._shapes = list(_shapes(config).items())
        self._requests: dict[int, Request] = {}
        attach(Stage(config.device, engine.update_weights))

    @remote
    def add(self, request_id: int, request: Request) -> None:
        self._requests[request_id] = request
        self._engine.add(request)

    @remote
    def cancel(self, request_id: int, indices: list[int]) -> None:
        samples = [self._requests[request_id].samples[index] for index in indices]
        self._engine.cancel(samples)
        self._record(StepOutput(finish_reasons=dict.fromkeys(samples, "stop")))

    @remote
    def step(self) -> None:
        self._record(self._engine.step())

    @remote
    def drain(self) -> None:
        for output in self._engine.drain():
            self._record(output)

    @remote
    def update_weights(self) -> None:
        with contextlib.suppress(_UpdateAborted):
            self._engine.update_weights(self._receive_weights())

    @remote
    def sleep(self) -> None:
        self._engine.sleep()

    @remote
    def wake(self) -> None:
        self._engine.wake()

    def _receive_weights(self) -> Weights:
        while True:
            header = torch.zeros(2, dtype=torch.long, device=self._device)
            dist.broadcast(header, 0)
            index, dtype = header.tolist()
            if index == _COMPLETE:
                return
            if index == _ABORTED:
                raise _UpdateAborted
            name, shape = self._shapes[index]
            tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=self._device)
            dist.broadcast(tensor, 0)
            yield name, tensor

    def _record(self, output: StepOutput) -> None:
        output.extend_samples()
        if done := {s.request for s in output.finish_reasons if s.request.is_finished}:
            self._requests = {n: r for n, r in self._requests.items() if r not in done}
