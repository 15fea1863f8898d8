"""The trainer's gRPC service. It answers from the first moment, so it imports no torch."""

import asyncio
import uuid
from typing import TYPE_CHECKING, Any, get_args

import grpc

from paceline.checks.preflight import loaded_code
from paceline.config import Config
from paceline.config.schema import Transport
from paceline.errors import InvalidError, PacelineError, RefusedError, describe
from paceline.net import rpc
from paceline.net.address import split_address
from paceline.net.server import Limit
from paceline.plugins import kept_code
from paceline.v1 import trainer_pb2 as pb
from trainer_svc.api.control import ControlService
from trainer_svc.fleet.router import Fleet

if TYPE_CHECKING:
    from trainer_svc.fleet.membership import Membership

MAX_REPLICAS = 1024
MAX_NAME_LENGTH = 128


class TrainerService:
    def __init__(self, config: Config) -> None:
        """Keeps the user's code in the run folder, before any other process can need it."""
        self._config = config
        self._kept_code_sha256 = kept_code.save(config.run.dir, loaded_code(config))
        self.incarnation = uuid.uuid4().hex
        self.fleet = Fleet()
        self.control = ControlService(self.fleet)
        self._opened = asyncio.Event()
        self._members: Membership | None = None
        self._registering = Limit(MAX_REPLICAS, "waiting replicas")
        self._joined = Limit(MAX_REPLICAS, "replicas")

    def open(self, members: "Membership", welcome: pb.RegisterResponse, gpu: str) -> None:
        """Until now, Register calls have waited."""
        self._members, self._welcome, self._gpus = members, welcome, {gpu}
        self._opened.set()

    async def Register(self, request: pb.RegisterRequest, context: Any) -> pb.RegisterResponse:
        if request.protocol != rpc.PROTOCOL:
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"it speaks protocol {request.protocol} and the trainer {rpc.PROTOCOL}: "
                "install the same Paceline on both",
            )
        if len(request.gpu) > MAX_NAME_LENGTH:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "gpu is not a UUID")
        async with self._registering.held(context):
            await self._opened.wait()
        response = pb.RegisterResponse(
            gpu_is_shared=bool(request.gpu) and request.gpu in self._gpus,
            kept_code_sha256=self._kept_code_sha256,
        )
        response.MergeFrom(self._welcome)
        self._gpus.add(request.gpu)
        return response

    async def Join(self, _: Any, context: Any) -> None:
        async with self._joined.held(context):
            try:
                async with rpc.deadline(self._config.rollout.lease, "hello"):
                    hello = _checked_hello(await rpc.read(context))
                if not self._members or hello.incarnation != self.incarnation:
                    raise PacelineError("the trainer has restarted since this replica registered")
                await self._members.attend(hello, context)
            except InvalidError as error:
                await context.abort(error.code, str(error))
            except RefusedError as error:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            except Exception as error:
                await context.abort(grpc.StatusCode.ABORTED, describe(error))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        return self.status()

    def status(self) -> pb.GetStatusResponse:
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
                capacity=replica.capacity,
                transport=replica.transport,
            )
            for replica in self.fleet.replicas.values()
        ]
        loop = self.control.loop
        return pb.GetStatusResponse(
            version=report.version if report else None,
            checksum=report.checksum if report else "",
            steps=self._config.grpo.steps,
            replicas=replicas,
            state=self.control.state,
            model=self._config.model.name,
            folder=str(self._config.run.dir),
            metrics={k: v for k, v in loop.metrics.items() if k != "step"} if loop else {},
            waiting_prompts=loop.rollouts.ledger.waiting if loop else 0,
        )


def _checked_hello(request: pb.JoinRequest) -> pb.Hello:
    hello = request.hello
    if not request.HasField("hello"):
        raise InvalidError("the first message must be a hello")
    if not (0 < len(hello.name) <= MAX_NAME_LENGTH and hello.name.isprintable()):
        raise InvalidError(f"a name has 1 to {MAX_NAME_LENGTH} printable characters")
    if hello.transport not in ("", *get_args(Transport)):
        raise InvalidError(f"there is no transport {hello.transport!r:.40}")
    try:
        split_address(hello.address)
    except ValueError as error:
        raise InvalidError(str(error)) from None
    return hello
