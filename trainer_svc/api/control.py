"""The operator's calls. They are answered from the first moment, so this imports no torch."""

import asyncio
import contextlib
import json
import logging
import math
from collections.abc import AsyncIterator, Collection
from typing import TYPE_CHECKING, Any

from grpc import StatusCode

from paceline.data import Row
from paceline.errors import CallError, InvalidError, PacelineError, Stopped, describe
from paceline.net.server import Limit
from paceline.run_folder import RunFolder
from paceline.v1 import control_pb2 as pb
from paceline.v1 import trainer_pb2
from trainer_svc.fleet.router import Fleet

if TYPE_CHECKING:
    from trainer_svc.loop import Loop

log = logging.getLogger(__name__)

MAX_CALLS = 64
MAX_WATCHERS = 64
MAX_WAITING_PROMPTS = 10_000
_POLL_SECONDS = 0.05


class ControlService:
    def __init__(self, fleet: Fleet) -> None:
        self.loop: Loop | None = None
        self._fleet, self._failure = fleet, ""
        self._started, self._ended = asyncio.Event(), asyncio.Event()
        self._calls = Limit(MAX_CALLS, "control calls")
        self._watchers = Limit(MAX_WATCHERS, "streams of metrics")

    async def run(self, loop: "Loop", required_columns: Collection[str]) -> None:
        """Runs the loop, with operators in control of it."""
        from trainer_svc.rollouts.submissions import Submissions

        path, rollouts = RunFolder(loop.config.run.dir).submitted, loop.rollouts
        self._submissions = await asyncio.to_thread(
            Submissions, path, rollouts.prompts, required_columns
        )
        if self._submissions.count < rollouts.ledger.submitted:
            raise PacelineError(f"cannot resume: {path} lacks prompts that the checkpoint names")
        rollouts.submissions, rollouts.ledger.submitted = self._submissions, self._submissions.count
        self.loop = loop
        self._started.set()
        try:
            await loop.run()
        except Exception as error:
            self._failure = "" if isinstance(error, Stopped) else describe(error)[:2000]
            raise
        finally:
            self._ended.set()

    @property
    def state(self) -> "trainer_pb2.RunState.ValueType":
        if not (loop := self.loop):
            return trainer_pb2.RUN_STATE_STARTING
        if loop.stop.is_set() or loop.step_lock.is_closed:
            return trainer_pb2.RUN_STATE_ENDING
        if loop.step_lock.unpaused.is_set():
            return trainer_pb2.RUN_STATE_RUNNING
        return trainer_pb2.RUN_STATE_PAUSED

    async def WatchMetrics(self, request: pb.WatchMetricsRequest, context: Any) -> None:
        # From the file, so that a slow reader needs no queue and holds nobody up.
        async with self._answering(context, self._watchers) as loop:
            with RunFolder(loop.config.run.dir).metrics.open("rb") as file:
                while True:
                    was_over, place = self._ended.is_set(), file.tell()
                    if (line := file.readline()).endswith(b"\n"):
                        if (row := json.loads(line))["step"] >= request.from_step:
                            await context.write(_as_message(row))
                        await asyncio.sleep(0)
                    elif was_over:
                        return self._raise_if_failed()
                    else:
                        file.seek(place)
                        await asyncio.sleep(_POLL_SECONDS)

    async def Pause(self, _: pb.PauseRequest, context: Any) -> pb.PauseResponse:
        async with self._answering(context) as loop:
            loop.step_lock.unpaused.clear()
            async with loop.step_lock.between_steps():
                log.info("Paused after step %d", loop.metrics["step"])
                return pb.PauseResponse(step=loop.metrics["step"])

    async def Resume(self, _: pb.ResumeRequest, context: Any) -> pb.ResumeResponse:
        async with self._answering(context) as loop, loop.step_lock.between_steps():
            loop.step_lock.unpaused.set()
            log.info("Resumed")
            return pb.ResumeResponse()

    async def Checkpoint(self, _: pb.CheckpointRequest, context: Any) -> pb.CheckpointResponse:
        async with self._answering(context) as loop:
            # A caller that hangs up must not cut the work short.
            return pb.CheckpointResponse(step=await asyncio.shield(self._checkpoint(loop)))

    async def Stop(self, _: pb.StopRequest, context: Any) -> pb.StopResponse:
        async with self._answering(context) as loop:
            log.info("Stopping, at an operator's call")
            loop.stop.set()
            await self._ended.wait()
            self._raise_if_failed()
            return pb.StopResponse(step=loop.metrics["step"])

    async def SubmitPrompts(
        self, request: pb.SubmitPromptsRequest, context: Any
    ) -> pb.SubmitPromptsResponse:
        async with self._answering(context) as loop:
            if not 0 < len(request.rows_json) <= MAX_WAITING_PROMPTS:
                raise InvalidError(f"a call takes 1 to {MAX_WAITING_PROMPTS:,} rows")
            rows = []
            for index, text in enumerate(request.rows_json):
                try:
                    rows.append(self._submissions.checked(text))
                except ValueError as error:
                    raise InvalidError(f"row {index}: {error}") from None
                await asyncio.sleep(0)
            ids = await asyncio.shield(self._submit(loop, rows))
            return pb.SubmitPromptsResponse(prompt_ids=ids)

    async def DrainReplica(
        self, request: pb.DrainReplicaRequest, context: Any
    ) -> pb.DrainReplicaResponse:
        async with self._answering(context):
            if not (replica := self._fleet.replicas.get(request.name)):
                raise CallError(StatusCode.NOT_FOUND, f"no replica is named {request.name!r:.200}")
            log.info("Draining %s, at an operator's call", replica.name)
            replica.draining = True
            while not replica.is_gone:  # Its lease and its groups' deadlines bound this.
                await asyncio.sleep(_POLL_SECONDS)
            return pb.DrainReplicaResponse()

    @contextlib.asynccontextmanager
    async def _answering(self, context: Any, limit: Limit | None = None) -> AsyncIterator["Loop"]:
        async with (limit or self._calls).held(context):
            await self._started.wait()
            assert self.loop
            try:
                yield self.loop
            except PacelineError as error:
                code = error.code if isinstance(error, CallError) else StatusCode.INTERNAL
                await context.abort(code, str(error)[:2000])

    async def _checkpoint(self, loop: "Loop") -> int:
        async with loop.step_lock.between_steps():
            if not (step := loop.metrics["step"]):
                raise CallError(StatusCode.FAILED_PRECONDITION, "no step has finished yet")
            await loop.checkpoint()
        await loop.checkpoints.flush()
        return step

    async def _submit(self, loop: "Loop", rows: list[Row]) -> range:
        # Only a step uses up slots, so those counted here are still there after the write.
        async with loop.step_lock.between_steps():
            ledger = loop.rollouts.ledger
            if (room := loop.rollouts.scheduler.slots_left - ledger.waiting) < len(rows):
                raise CallError(
                    StatusCode.FAILED_PRECONDITION,
                    f"the remaining steps have room for {max(room, 0)} more prompts",
                )
            if ledger.waiting + len(rows) > MAX_WAITING_PROMPTS:
                raise CallError(
                    StatusCode.RESOURCE_EXHAUSTED,
                    f"{ledger.waiting:,} prompts are waiting, and {MAX_WAITING_PROMPTS:,} may",
                )
            ids = await asyncio.to_thread(self._submissions.add, rows)
            ledger.submitted = self._submissions.count
        log.info("Prompts %d to %d were submitted", ids[0], ids[-1])
        return ids

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise CallError(StatusCode.ABORTED, f"the run failed: {self._failure}")


def _as_message(row: dict[str, Any]) -> pb.WatchMetricsResponse:
    values = {name: math.nan if value is None else value for name, value in row.items()}
    return pb.WatchMetricsResponse(step=int(values.pop("step")), metrics=values)
