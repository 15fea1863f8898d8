"""Operates a live run, from plain code or async code. Loads no torch. See docs/api.md."""

import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict, Unpack, cast

import grpc

from paceline.errors import CallError, InvalidError, PacelineError
from paceline.net import channels
from paceline.net.address import split_address
from paceline.net.auth import Credentials
from paceline.v1 import control_pb2 as pb
from paceline.v1 import (
    control_pb2_grpc,
    generate_pb2,
    generate_pb2_grpc,
    trainer_pb2,
    trainer_pb2_grpc,
)

Prompt = str | Sequence[Mapping[str, str]]
Row = Mapping[str, Any]
State = Literal["starting", "running", "paused", "ending"]


@dataclass(frozen=True)
class Device:
    """Says where one rank computes. On a CPU, `gpu` and `uuid` are empty."""

    host: str
    gpu: str
    uuid: str


@dataclass(frozen=True)
class Replica:
    name: str
    address: str
    version: int | None
    """The version that it serves, or None while it catches up."""
    groups: int
    """The groups that it has in flight."""
    capacity: int
    """The most groups that it takes, or 0 for a server that only follows the weights."""
    transport: str
    draining: bool
    devices: tuple[Device, ...] = ()


@dataclass(frozen=True)
class Status:
    state: State
    step: int | None
    """The last finished step, or None while starting."""
    steps: int
    model: str
    folder: str
    metrics: dict[str, float]
    """The last finished step's metrics, without its refit and its evaluation."""
    waiting_prompts: int
    """The submitted prompts that are not yet sent to a replica."""
    replicas: tuple[Replica, ...]
    devices: tuple[Device, ...] = ()
    """The trainer's, by rank, once they have all started."""


@dataclass(frozen=True)
class Generation:
    text: str
    version: int
    """The version that sampled the first token."""
    last_version: int
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


class _Options(TypedDict, total=False):
    raw: bool
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    stop: Sequence[str]


class _Stubs:
    _connect: Any

    def __init__(self, address: str, *, token: str | None = None, timeout: float = 600) -> None:
        """`token` replaces the environment's. `timeout` bounds each call but `metrics`."""
        self._address, self._timeout = address.strip(), timeout
        try:
            split_address(self._address)
        except ValueError as error:
            raise PacelineError(str(error)) from None
        credentials = Credentials.from_environment()
        if token is not None:
            credentials = dataclasses.replace(credentials, token=token)
        self._channel = self._connect(self._address, credentials)
        self._trainer: Any = trainer_pb2_grpc.TrainerServiceStub(self._channel)
        self._control: Any = control_pb2_grpc.ControlServiceStub(self._channel)
        self._generator: Any = generate_pb2_grpc.GenerateServiceStub(self._channel)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            message = f"{self._address}: {error.code().name}: {error.details()}"
            raise CallError(error.code(), message) from None


class Client(_Stubs):
    """Operates a live run. Threads may share one client. A call that fails raises CallError."""

    _connect = staticmethod(channels.connect_blocking)

    def status(self) -> Status:
        return _status(self._call(self._trainer.GetStatus, trainer_pb2.GetStatusRequest()))

    def metrics(self, from_step: int = 0) -> Iterator[dict[str, float]]:
        """Yields the rows of metrics.jsonl, then each new one, until the run ends."""
        call = self._control.WatchMetrics(pb.WatchMetricsRequest(from_step=max(from_step, 0)))
        try:
            with self._errors():
                yield from map(_row, call)
        finally:
            call.cancel()

    def pause(self) -> int:
        """Returns the last finished step. No other finishes until `resume`."""
        return self._call(self._control.Pause, pb.PauseRequest()).step

    def resume(self) -> None:
        self._call(self._control.Resume, pb.ResumeRequest())

    def checkpoint(self) -> int:
        """Returns the last finished step, once it is on the disk."""
        return self._call(self._control.Checkpoint, pb.CheckpointRequest()).step

    def stop(self) -> int:
        """Checkpoints and ends the run. Returns the step from which it can be resumed."""
        return self._call(self._control.Stop, pb.StopRequest()).step

    def submit(self, rows: Iterable[Row]) -> list[int]:
        """Has each row trained once, ahead of the data. Returns their prompt ids."""
        return list(self._call(self._control.SubmitPrompts, _submission(rows)).prompt_ids)

    def generate(self, prompt: Prompt, **options: Unpack[_Options]) -> Generation:
        """Completes text or messages with the current weights, by default as the run samples."""
        return _generation(self._call(self._generator.Generate, _request(prompt, options)))

    def drain(self, replica: str) -> None:
        """Returns once the replica has answered its prompts and left."""
        self._call(self._control.DrainReplica, pb.DrainReplicaRequest(name=replica))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Any, request: Any) -> Any:
        with self._errors():
            return method(request, timeout=self._timeout)


class AsyncClient(_Stubs):
    """Has the methods of `Client`, for async code. Make it inside the loop that will use it."""

    _connect = staticmethod(channels.connect)

    async def status(self) -> Status:
        return _status(await self._call(self._trainer.GetStatus, trainer_pb2.GetStatusRequest()))

    async def metrics(self, from_step: int = 0) -> AsyncIterator[dict[str, float]]:
        call = self._control.WatchMetrics(pb.WatchMetricsRequest(from_step=max(from_step, 0)))
        try:
            with self._errors():
                async for message in call:
                    yield _row(message)
        finally:
            call.cancel()

    async def pause(self) -> int:
        return (await self._call(self._control.Pause, pb.PauseRequest())).step

    async def resume(self) -> None:
        await self._call(self._control.Resume, pb.ResumeRequest())

    async def checkpoint(self) -> int:
        return (await self._call(self._control.Checkpoint, pb.CheckpointRequest())).step

    async def stop(self) -> int:
        return (await self._call(self._control.Stop, pb.StopRequest())).step

    async def submit(self, rows: Iterable[Row]) -> list[int]:
        return list((await self._call(self._control.SubmitPrompts, _submission(rows))).prompt_ids)

    async def generate(self, prompt: Prompt, **options: Unpack[_Options]) -> Generation:
        return _generation(await self._call(self._generator.Generate, _request(prompt, options)))

    async def drain(self, replica: str) -> None:
        await self._call(self._control.DrainReplica, pb.DrainReplicaRequest(name=replica))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: Any, request: Any) -> Any:
        with self._errors():
            return await method(request, timeout=self._timeout)


def _status(message: trainer_pb2.GetStatusResponse) -> Status:
    state = trainer_pb2.RunState.Name(message.state).removeprefix("RUN_STATE_").lower()
    return Status(
        state=cast(State, state),
        step=_version(message),
        steps=message.steps,
        model=message.model,
        folder=message.folder,
        metrics=dict(sorted(message.metrics.items())),
        waiting_prompts=message.waiting_prompts,
        replicas=tuple(map(_replica, message.replicas)),
        devices=_devices(message.devices),
    )


def _replica(r: trainer_pb2.ReplicaStatus) -> Replica:
    load = r.groups, r.capacity
    return Replica(
        r.name, r.address, _version(r), *load, r.transport, r.draining, _devices(r.devices)
    )


def _devices(messages: Iterable[trainer_pb2.Device]) -> tuple[Device, ...]:
    return tuple(Device(one.host, one.gpu, one.uuid) for one in messages)


def _version(message: trainer_pb2.GetStatusResponse | trainer_pb2.ReplicaStatus) -> int | None:
    return message.version if message.HasField("version") else None


def _row(message: pb.WatchMetricsResponse) -> dict[str, float]:
    return {"step": message.step, **dict(sorted(message.metrics.items()))}


def _submission(rows: Iterable[Row]) -> pb.SubmitPromptsRequest:
    if isinstance(rows, str | Mapping):
        raise InvalidError('expected a list of rows, such as [{"prompt": "1+1", "answer": 2}]')
    request = pb.SubmitPromptsRequest()
    for index, row in enumerate(rows):
        try:
            request.rows_json.append(json.dumps(dict(row) if isinstance(row, Mapping) else row))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidError(f"row {index}: {error}") from None
    return request


def _request(prompt: Prompt, options: _Options) -> generate_pb2.GenerateRequest:
    key = "prompt" if isinstance(prompt, str) else "messages"
    fields: dict[str, Any] = {key: prompt, **options}
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    try:
        return generate_pb2.GenerateRequest(**fields)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"cannot ask for that: {error}") from None


def _generation(message: generate_pb2.GenerateResponse) -> Generation:
    return Generation(*(getattr(message, field.name) for field in dataclasses.fields(Generation)))
