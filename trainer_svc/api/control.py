"""Serves the operator's calls. They are accepted from the first moment, so it imports no torch."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from grpc import StatusCode
from grpc.aio import ServicerContext as Context

from paceline.errors import CallError, PacelineError
from paceline.net.server import Limit
from paceline.v1 import control_pb2 as pb
from trainer_svc.run_state import RunState

if TYPE_CHECKING:
    from trainer_svc.controls import RunControls

log = logging.getLogger(__name__)

MAX_CALLS = 64
MAX_WATCHERS = 64


class ControlService:
    """Translates gRPC calls into those of `RunControls`, once the loop has started."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._calls = Limit(MAX_CALLS, "control calls")
        self._watchers = Limit(MAX_WATCHERS, "streams of metrics")

    async def WatchMetrics(self, request: pb.WatchMetricsRequest, context: Context) -> None:
        async with self._controls(context, self._watchers) as controls:
            async for row in controls.recorder.follow():
                if (step := row.pop("step")) >= request.from_step:
                    values = {k: math.nan if v is None else v for k, v in row.items()}
                    await context.write(pb.WatchMetricsResponse(step=step, metrics=values))
            controls.raise_if_failed()

    async def Pause(self, _: pb.PauseRequest, context: Context) -> pb.PauseResponse:
        async with self._controls(context) as controls:
            return pb.PauseResponse(step=await controls.pause())

    async def Resume(self, _: pb.ResumeRequest, context: Context) -> pb.ResumeResponse:
        async with self._controls(context) as controls:
            await controls.resume()
            return pb.ResumeResponse()

    async def Checkpoint(self, _: pb.CheckpointRequest, context: Context) -> pb.CheckpointResponse:
        async with self._controls(context) as controls:
            # A caller that hangs up must not cut the work short.
            return pb.CheckpointResponse(step=await asyncio.shield(controls.checkpoint()))

    async def Stop(self, _: pb.StopRequest, context: Context) -> pb.StopResponse:
        async with self._controls(context) as controls:
            return pb.StopResponse(step=await controls.stop())

    async def SubmitPrompts(
        self, request: pb.SubmitPromptsRequest, context: Context
    ) -> pb.SubmitPromptsResponse:
        async with self._controls(context) as controls:
            return pb.SubmitPromptsResponse(prompt_ids=await controls.submit(request.rows_json))

    async def DrainReplica(
        self, request: pb.DrainReplicaRequest, context: Context
    ) -> pb.DrainReplicaResponse:
        async with self._controls(context):
            if not (replica := self._run.fleet.replicas.get(request.name)):
                raise CallError(StatusCode.NOT_FOUND, f"no replica is named {request.name!r:.200}")
            log.info("Draining %s, at an operator's call", replica.name)
            replica.draining = True
            # Its lease and its groups' deadlines bound this wait.
            await self._run.fleet.wait_until(lambda: replica.is_gone)
            return pb.DrainReplicaResponse()

    @contextlib.asynccontextmanager
    async def _controls(
        self, context: Context, limit: Limit | None = None
    ) -> AsyncIterator["RunControls"]:
        async with (limit or self._calls).held(context):
            try:
                yield await asyncio.shield(self._run.controls)
            except PacelineError as error:
                code = error.code if isinstance(error, CallError) else StatusCode.INTERNAL
                await context.abort(code, str(error)[:2000])
