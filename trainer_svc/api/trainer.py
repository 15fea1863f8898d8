"""Serves the replicas' calls and the status. It answers at once, so it imports no torch."""

import asyncio
from typing import get_args

import grpc
from grpc.aio import ServicerContext as Context

from paceline.config.refit import Transport
from paceline.errors import InvalidError, PacelineError, RefusedError, describe
from paceline.net import rpc
from paceline.net.address import split_address
from paceline.net.server import Limit
from paceline.v1 import trainer_pb2 as pb
from trainer_svc.run_state import RunState

MAX_REPLICAS = MAX_RANKS = 1024
MAX_NAME_LENGTH = 128


class TrainerService:
    """Checks what a replica sends, and passes it on to the run's `Membership`."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._registering = Limit(MAX_REPLICAS, "waiting replicas")
        self._joined = Limit(MAX_REPLICAS, "replicas")

    async def Register(self, request: pb.RegisterRequest, context: Context) -> pb.RegisterResponse:
        if request.protocol != rpc.PROTOCOL:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"it speaks protocol {request.protocol} and the trainer {rpc.PROTOCOL}: "
                "install the same Paceline on both",
            )
        if len(request.gpu) > MAX_NAME_LENGTH:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "gpu is not a UUID")
        async with self._registering.held(context):
            membership = await asyncio.shield(self._run.membership)
        return membership.register(request.gpu)

    async def Join(self, _: object, context: Context) -> None:
        async with self._joined.held(context):
            try:
                async with rpc.deadline(self._run.config.rollout.lease, "hello"):
                    hello = _checked_hello(await rpc.read(context))
                if not self._run.membership.done() or hello.incarnation != self._run.incarnation:
                    raise PacelineError("the trainer has restarted since this replica registered")
                await self._run.membership.result().serve(hello, context)
            except InvalidError as error:
                await context.abort(error.code, str(error))
            except RefusedError as error:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            except Exception as error:
                await context.abort(grpc.StatusCode.ABORTED, describe(error))

    async def GetStatus(self, _: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        return self._run.status()


def _checked_hello(request: pb.JoinRequest) -> pb.Hello:
    hello = request.hello
    if not request.HasField("hello"):
        raise InvalidError("the first message must be a hello")
    if not (0 < len(hello.name) <= MAX_NAME_LENGTH and hello.name.isprintable()):
        raise InvalidError(f"a name has 1 to {MAX_NAME_LENGTH} printable characters")
    texts = [text for one in hello.devices for text in (one.host, one.gpu, one.uuid)]
    if len(hello.devices) > MAX_RANKS:
        raise InvalidError(f"a replica has at most {MAX_RANKS} devices")
    if not all(len(text) <= MAX_NAME_LENGTH and text.isprintable() for text in texts):
        raise InvalidError(f"a device's fields have up to {MAX_NAME_LENGTH} printable characters")
    if hello.transport not in ("", *get_args(Transport)):
        raise InvalidError(f"there is no transport {hello.transport!r:.40}")
    try:
        split_address(hello.address)
    except ValueError as error:
        raise InvalidError(str(error)) from None
    return hello
