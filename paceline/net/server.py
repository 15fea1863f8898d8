"""Builds the gRPC server that both services run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from paceline.errors import PacelineError
from paceline.net.address import join_address, split_address
from paceline.net.auth import Credentials, check_exposure, is_insecure
from paceline.net.channels import LIMITS
from paceline.net.guards import TokenGuard, UserGuard
from paceline.v1 import (
    control_pb2_grpc,
    generate_pb2_grpc,
    refit_pb2_grpc,
    rollout_pb2_grpc,
    trainer_pb2_grpc,
)

MAX_GROUPS = 4096
"""The most groups under way on one replica."""
MAX_GENERATIONS = 256
"""The most Generate calls under way on one service."""

_SERVICES: dict[str, Callable[..., None]] = {
    "ControlService": control_pb2_grpc.add_ControlServiceServicer_to_server,
    "GenerateService": generate_pb2_grpc.add_GenerateServiceServicer_to_server,
    "RefitService": refit_pb2_grpc.add_RefitServiceServicer_to_server,
    "RolloutService": rollout_pb2_grpc.add_RolloutServiceServicer_to_server,
    "TrainerService": trainer_pb2_grpc.add_TrainerServiceServicer_to_server,
}


class Server:
    """Serves gRPC, with reflection and health. It is NOT_SERVING until told otherwise."""

    def __init__(self, listen: str) -> None:
        credentials = check_exposure(listen)
        same_user, guards = UserGuard(), list[grpc.aio.ServerInterceptor]()
        if credentials.token:
            guards.append(TokenGuard(credentials))
        elif not (credentials.tls or is_insecure()):
            guards.append(same_user)
        # With SO_REUSEPORT, two runs on one port would each get half of the calls.
        options = [*LIMITS, ("grpc.so_reuseport", 0)]
        self._server = grpc.aio.server(options=options, interceptors=guards)
        self._health = health.aio.HealthServicer()  # type: ignore[attr-defined]
        self._names: list[str] = []
        try:
            self.port = self._bind(listen, credentials)
        except RuntimeError:
            raise PacelineError(f"cannot listen on {listen}: is it taken?") from None
        self.host = split_address(listen)[0]
        self.address = join_address(self.host, self.port)
        same_user.listens_on(self.host, self.port)

    def _bind(self, listen: str, credentials: Credentials) -> int:
        if not (tls := credentials.tls):
            return self._server.add_insecure_port(listen)
        own = [(tls.key.read_bytes(), tls.certificate.read_bytes())]
        mutual = grpc.ssl_server_credentials(own, tls.ca.read_bytes(), require_client_auth=True)
        return self._server.add_secure_port(listen, mutual)

    def add(self, service: str, servicer: object) -> None:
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


class Limit:
    """Bounds how many calls of one kind are under way."""

    def __init__(self, most: int, what: str) -> None:
        self.count, self._most, self._what = 0, most, what

    @asynccontextmanager
    async def held(self, context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
        if self.count >= self._most:
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the limit of {self._most:,} {self._what} at once is reached",
            )
        self.count += 1
        try:
            yield
        finally:
            self.count -= 1
