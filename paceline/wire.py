"""The gRPC plumbing that both services share."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from paceline.address import is_loopback, join_address, split_address
from paceline.errors import PacelineError, Stopped
from paceline.v1 import refit_pb2_grpc, rollout_pb2_grpc, trainer_pb2_grpc

T = TypeVar("T")

PROTOCOL = 1
"""Raised whenever a trainer and a replica of different releases could not work together."""

MAX_MESSAGE_BYTES = 128 << 20

_SERVICES: dict[str, Callable[..., None]] = {
    "RefitService": refit_pb2_grpc.add_RefitServiceServicer_to_server,
    "RolloutService": rollout_pb2_grpc.add_RolloutServiceServicer_to_server,
    "TrainerService": trainer_pb2_grpc.add_TrainerServiceServicer_to_server,
}
_LIMITS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]


def connect(address: str) -> grpc.aio.Channel:
    options = [
        *_LIMITS,
        # A new channel must not inherit the dead connection or the back-off of an earlier one.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", 0),
    ]
    return grpc.aio.insecure_channel(address, options)


def check_exposure(address: str) -> None:
    if not is_loopback(split_address(address)[0]) and os.environ.get("PACELINE_INSECURE") != "1":
        raise PacelineError(
            f"{address} is not a loopback address, and calls are neither authenticated nor "
            "encrypted: set PACELINE_INSECURE=1 if the network is trusted"
        )


class Server:
    """A gRPC server with reflection and health. It is NOT_SERVING until told otherwise."""

    def __init__(self, listen: str) -> None:
        check_exposure(listen)
        # With SO_REUSEPORT, two runs on one port would each get half of the calls.
        self._server = grpc.aio.server(options=[*_LIMITS, ("grpc.so_reuseport", 0)])
        self._health = health.aio.HealthServicer()  # type: ignore[attr-defined]
        self._names: list[str] = []
        try:
            self.port = self._server.add_insecure_port(listen)
        except RuntimeError:
            raise PacelineError(f"cannot listen on {listen}: is it taken?") from None
        self.host = split_address(listen)[0]
        self.address = join_address(self.host, self.port)

    def add(self, service: str, servicer: Any) -> None:
        _SERVICES[service](servicer, self._server)
        self._names.append(f"paceline.v1.{service}")

    async def start(self) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._names, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        await self.set_serving(False)
        await self._server.start()

    async def set_serving(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in "", *self._names:
            await self._health.set(name, status.SERVING if serving else status.NOT_SERVING)

    async def stop(self) -> None:
        await self._server.stop(grace=0.5)


@asynccontextmanager
async def deadline(seconds: float, awaited: str) -> AsyncIterator[None]:
    """`asyncio.timeout`, with an error that says what did not come."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise PacelineError(f"no {awaited} within {seconds:g} s") from None


async def unless_stopped(stop: asyncio.Event, work: Coroutine[Any, Any, T]) -> T:
    """Raises Stopped, and cancels the work, if `stop` comes first."""
    task, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    if task.cancel():
        raise Stopped
    return task.result()


async def read(stream: Any) -> Any:
    """The next message of a call or a servicer context. The end of the stream is an error."""
    try:
        message = await stream.read()
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        # grpc.aio reports a cancelled call as if the reading task had been cancelled.
        raise PacelineError("the call was cancelled") from None
    if message is grpc.aio.EOF:
        raise PacelineError("the other side ended the call")
    return message


async def write(call: Any, message: Any) -> None:
    """Writes to a client call. If the call is over, raises the status that ended it."""
    try:
        await call.write(message)
    except (asyncio.InvalidStateError, asyncio.CancelledError, grpc.aio.AioRpcError):
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        status = await call.code(), grpc.aio.Metadata(), grpc.aio.Metadata(), await call.details()
        raise grpc.aio.AioRpcError(*status) from None
