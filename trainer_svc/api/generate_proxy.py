"""The trainer's Generate call, which a replica answers."""

from typing import Any

import grpc

from paceline.errors import PacelineError, describe
from paceline.net import rpc
from paceline.net.server import MAX_GENERATIONS, Limit
from paceline.v1 import generate_pb2 as pb
from trainer_svc.fleet.router import Fleet

MAX_SECONDS = 3600


class GenerateProxy:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._limit = fleet, Limit(MAX_GENERATIONS, "generations")

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> pb.GenerateResponse:
        async with self._limit.held(context), self._fleet.turn():
            code, cause = grpc.StatusCode.UNAVAILABLE, "no replica is serving"
            able = [r for r in self._fleet.replicas.values() if r.version is not None]
            for replica in sorted(able, key=lambda r: r.load + r.generations):
                if replica.draining or replica.is_gone:
                    continue
                replica.generations += 1
                try:
                    call = replica.generator.Generate(request, timeout=MAX_SECONDS)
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
