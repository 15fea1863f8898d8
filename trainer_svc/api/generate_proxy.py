"""Serves Generate on the trainer's port."""

import grpc
from grpc.aio import ServicerContext as Context

from paceline.errors import PacelineError, describe
from paceline.net import rpc
from paceline.net.server import MAX_GENERATIONS, Limit
from paceline.v1 import generate_pb2 as pb
from trainer_svc.fleet.colocation import GpuLock
from trainer_svc.fleet.fleet import Fleet

MAX_SECONDS = 3600


class GenerateProxy:
    """Forwards each call to the least busy replica, and to the next if that one is gone."""

    def __init__(self, fleet: Fleet, engine_lock: GpuLock) -> None:
        self._router, self._engine_lock = fleet.router, engine_lock
        self._limit = Limit(MAX_GENERATIONS, "generations")

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._limit.held(context), self._engine_lock():
            code, cause = grpc.StatusCode.UNAVAILABLE, "no replica is serving"
            for replica in self._router.generate_candidates():
                replica.generations += 1
                try:
                    call = replica.generate_stub.Generate(request, timeout=MAX_SECONDS)
                    return await rpc.answer(call)
                except grpc.aio.AioRpcError as error:
                    if error.code() not in (code, grpc.StatusCode.CANCELLED):
                        code, cause = error.code(), error.details() or ""
                        break
                    cause = f"{replica.name} failed: {describe(error)}"
                except PacelineError:  # Its eviction has cancelled the call.
                    cause = f"{replica.name} has left"
                finally:
                    replica.generations -= 1
            return await context.abort(code, cause)
