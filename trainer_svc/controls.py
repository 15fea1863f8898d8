"""Lets an operator pause, checkpoint, stop, watch and feed a live run."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from grpc import StatusCode

from paceline.data import Row
from paceline.errors import CallError, InvalidError, Stopped, describe
from paceline.v1 import trainer_pb2 as pb
from trainer_svc.checkpoint.checkpointer import Checkpointer
from trainer_svc.metrics.jsonl import RunRecorder
from trainer_svc.rollouts.buffer import RolloutBuffer
from trainer_svc.rollouts.submissions import Submissions
from trainer_svc.step_lock import StepLock

log = logging.getLogger(__name__)

MAX_WAITING_PROMPTS = 10_000


@dataclass
class RunControls:
    """Offers all that an operator can do. Each change happens between two whole steps."""

    recorder: RunRecorder
    _rollouts: RolloutBuffer
    _submissions: Submissions
    _checkpointer: Checkpointer
    _lock: StepLock
    _stop: asyncio.Event
    _ended: asyncio.Event = field(default_factory=asyncio.Event)
    _failure: str = ""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps the loop's run, so that waiting operators learn how it ended."""
        try:
            yield
        except Exception as error:
            self._failure = "" if isinstance(error, Stopped) else describe(error)[:2000]
            raise
        finally:
            self._ended.set()
            self.recorder.close()

    def add_status(self, status: pb.GetStatusResponse) -> None:
        if self._stop.is_set() or self._lock.is_closed:
            status.state = pb.RUN_STATE_ENDING
        elif self._lock.unpaused.is_set():
            status.state = pb.RUN_STATE_RUNNING
        else:
            status.state = pb.RUN_STATE_PAUSED
        status.metrics.update({k: v for k, v in self.recorder.latest.items() if k != "step"})
        status.waiting_prompts = self._rollouts.ledger.waiting

    async def pause(self) -> int:
        self._lock.unpaused.clear()
        async with self._lock.between_steps():
            await self.recorder.flush_rollouts()
            log.info("Paused after step %d", self._rollouts.step)
            return self._rollouts.step

    async def resume(self) -> None:
        async with self._lock.between_steps():
            self._lock.unpaused.set()
            log.info("Resumed")

    async def checkpoint(self) -> int:
        async with self._lock.between_steps():
            if not (step := self._rollouts.step):
                raise CallError(StatusCode.FAILED_PRECONDITION, "no step has finished yet")
            await self._checkpointer.save()
        await self._checkpointer.manager.flush()
        return step

    async def stop(self) -> int:
        log.info("Stopping, at an operator's call")
        self._stop.set()
        await self._ended.wait()
        self.raise_if_failed()
        return self._rollouts.step

    def raise_if_failed(self) -> None:
        if self._failure:
            raise CallError(StatusCode.ABORTED, f"the run failed: {self._failure}")

    async def submit(self, rows_json: Sequence[str]) -> list[int]:
        """Queues all of the rows or none, and returns their prompt ids."""
        if not 0 < len(rows_json) <= MAX_WAITING_PROMPTS:
            raise InvalidError(f"a call takes 1 to {MAX_WAITING_PROMPTS:,} rows")
        rows = []
        for index, text in enumerate(rows_json):
            try:
                rows.append(self._submissions.checked(text))
            except ValueError as error:
                raise InvalidError(f"row {index}: {error}") from None
            await asyncio.sleep(0)
        return await asyncio.shield(self._add(rows))

    async def _add(self, rows: list[Row]) -> list[int]:
        # Only a step uses up slots, so those counted here are still there after the write.
        async with self._lock.between_steps():
            ledger = self._rollouts.ledger
            if (room := self._rollouts.room_for_submissions) < len(rows):
                cause = f"the remaining steps have room for {max(room, 0)} more prompts"
                raise CallError(StatusCode.FAILED_PRECONDITION, cause)
            if ledger.waiting + len(rows) > MAX_WAITING_PROMPTS:
                cause = f"{ledger.waiting:,} prompts are waiting, and {MAX_WAITING_PROMPTS:,} may"
                raise CallError(StatusCode.RESOURCE_EXHAUSTED, cause)
            added = await asyncio.to_thread(self._submissions.add, rows)
            for environment, _ in added:
                ledger.ledgers[environment].submit(1)
        log.info("%d prompts were submitted", len(added))
        return [prompt_id for _, prompt_id in added]
