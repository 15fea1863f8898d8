"""The trainer's gRPC service. It answers from the first moment, so it imports no torch."""

import asyncio
import uuid
from typing import TYPE_CHECKING, Any

import grpc

from paceline import wire
from paceline.config import Config
from paceline.errors import PacelineError, RefusedError, describe
from paceline.v1 import trainer_pb2 as pb
from trainer_svc.fleet import Fleet

if TYPE_CHECKING:
    from trainer_svc.members import Members


class TrainerService:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.incarnation = uuid.uuid4().hex
        self.fleet = Fleet()
        self._opened = asyncio.Event()
        self._members: Members | None = None

    def open(self, members: "Members", welcome: pb.RegisterResponse, gpu: str) -> None:
        """Until now, Register calls have waited."""
        self._members, self._welcome, self._gpus = members, welcome, {gpu}
        self._opened.set()

    async def Register(self, request: pb.RegisterRequest, context: Any) -> pb.RegisterResponse:
        if request.protocol != wire.PROTOCOL:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"it speaks protocol {request.protocol} and the trainer {wire.PROTOCOL}: "
                "install the same Paceline on both",
            )
        await self._opened.wait()
        response = pb.RegisterResponse(
            gpu_is_shared=bool(request.gpu) and request.gpu in self._gpus
        )
        response.MergeFrom(self._welcome)
        self._gpus.add(request.gpu)
        return response

    async def Join(self, _: Any, context: Any) -> None:
        try:
            async with wire.deadline(self._config.rollout.lease, "hello"):
                hello = (await wire.read(context)).hello
            if not self._members or hello.incarnation != self.incarnation:
                raise PacelineError("the trainer has restarted since this replica registered")
            await self._members.attend(hello, context)
        except RefusedError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except Exception as error:
            await context.abort(grpc.StatusCode.ABORTED, describe(error))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        sender = self._members.sender if self._members else None
        report = sender.result().report if sender and sender.done() else None
        replicas = [
            pb.ReplicaStatus(
                name=replica.name,
                address=replica.address,
                version=replica.version,
                checksum=replica.checksum,
                groups=replica.load,
                draining=replica.draining,
            )
            for replica in self.fleet.replicas.values()
        ]
        return pb.GetStatusResponse(
            version=report.version if report else None,
            checksum=report.checksum if report else "",
            steps=self._config.grpo.steps,
            replicas=replicas,
        )
