"""Registers a replica with the trainer, and keeps it in the fleet by heartbeats."""

import asyncio
import contextlib
import logging
import time
from typing import Any

import grpc

from paceline.errors import PacelineError, RefusedError, describe
from paceline.net import rpc
from paceline.net.channels import connect
from paceline.v1 import trainer_pb2 as pb
from paceline.v1 import trainer_pb2_grpc

log = logging.getLogger(__name__)

_BEATS_PER_LEASE = 5
_REGISTER_SECONDS = 10
# gRPC reports all of these as UNAVAILABLE, like a trainer that is not there yet.
_TLS_FAULTS = {
    "CERTIFICATE_VERIFY_FAILED": "its certificate has expired, or is not from PACELINE_TLS_CA",
    "Verification Check failed": "its certificate is for another name: see PACELINE_TLS_NAME",
    "WRONG_VERSION_NUMBER": "it does not use mTLS, and this replica does",
}
_HUNG_UP = "; a trainer with mTLS hangs up on a caller whose certificate is wrong or missing"


async def register(trainer: str, gpu: str, patience: float) -> pb.RegisterResponse:
    """Keeps trying for `patience` seconds: the trainer may be starting, or starting again."""
    deadline, has_logged = time.monotonic() + patience, False
    while True:
        try:
            async with connect(trainer) as channel:
                stub: Any = trainer_pb2_grpc.TrainerServiceStub(channel)
                request = pb.RegisterRequest(protocol=rpc.PROTOCOL, gpu=gpu)
                return await stub.Register(request, timeout=min(patience, _REGISTER_SECONDS))
        except grpc.aio.AioRpcError as error:
            _raise_if_refused(error)
            cause = describe(error)
            if fault := next((text for sign, text in _TLS_FAULTS.items() if sign in cause), None):
                raise RefusedError(f"cannot trust the trainer at {trainer}: {fault}") from None
            cause += _HUNG_UP if "Socket closed" in cause else ""
            if time.monotonic() > deadline:
                raise PacelineError(
                    f"no trainer answered at {trainer} for {patience:g} s ({cause})"
                ) from None
            if not has_logged:
                log.info("Waiting for the trainer at %s (%s)", trainer, cause)
                has_logged = True
        await asyncio.sleep(0.25)


async def join(trainer: str, hello: pb.Hello, lease: float, draining: asyncio.Event) -> bool:
    """Returns True when the trainer says to leave, and False when the connection is lost."""
    async with connect(trainer) as channel:
        call: Any = trainer_pb2_grpc.TrainerServiceStub(channel).Join()  # type: ignore[call-arg]
        admitted = asyncio.Event()
        heartbeats = asyncio.create_task(_heartbeat(call, hello, lease, admitted, draining))
        try:
            while True:
                async with rpc.deadline(lease, "word from the trainer"):
                    if (await rpc.read(call)).leave:
                        return True
                admitted.set()
        except (grpc.aio.AioRpcError, PacelineError) as error:
            _raise_if_refused(error)
            log.warning("Out of the fleet: %s", describe(error))
            return False
        finally:
            heartbeats.cancel()


async def _heartbeat(
    call: Any, hello: pb.Hello, lease: float, admitted: asyncio.Event, draining: asyncio.Event
) -> None:
    with contextlib.suppress(grpc.aio.AioRpcError):  # The reader sees it too.
        await rpc.write(call, pb.JoinRequest(hello=hello))
        await admitted.wait()  # If a write crosses a refusal, gRPC loses the refusal's status.
        while True:
            is_draining = draining.is_set()
            await rpc.write(call, pb.JoinRequest(heartbeat=pb.Heartbeat(draining=is_draining)))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(lease / _BEATS_PER_LEASE):
                    await (asyncio.Event() if is_draining else draining).wait()


def _raise_if_refused(error: Exception) -> None:
    if isinstance(error, grpc.aio.AioRpcError) and error.code() in (
        grpc.StatusCode.FAILED_PRECONDITION,
        grpc.StatusCode.INVALID_ARGUMENT,
        grpc.StatusCode.UNAUTHENTICATED,
        grpc.StatusCode.UNIMPLEMENTED,
    ):
        raise RefusedError(f"the trainer refused this replica: {error.details()}") from None
