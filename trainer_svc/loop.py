"""The training loop."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar

from paceline.config import Config
from paceline.errors import PacelineError, Stopped
from paceline.types import Prompt
from refit.sender import Report, Sender
from trainer_svc.batch import Batch
from trainer_svc.checkpoints import Checkpoints, Progress
from trainer_svc.evaluation import evaluate
from trainer_svc.fleet import Fleet
from trainer_svc.learners import Learner
from trainer_svc.packing import Packer
from trainer_svc.records import Metrics, Records
from trainer_svc.rollouts import Rollouts
from trainer_svc.sampler import Sampler

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_NON_FINITE_IN_A_ROW = 5


@dataclass
class Loop:
    config: Config
    learner: Learner
    on_learner: Callable[..., Awaitable[Any]]
    """Calls a function on the learner's thread."""
    rollouts: Rollouts
    sender: Sender
    fleet: Fleet
    sampler: Sampler
    held_out: list[Prompt]
    records: Records
    checkpoints: Checkpoints
    identity: dict[str, Any]
    stop: asyncio.Event
    metrics: Metrics = field(default_factory=lambda: {"step": 0})
    """Of the last finished step."""
    _non_finite: int = 0

    async def run(self) -> None:
        start = self._saved_step = self.metrics["step"]
        every = self.config.run.checkpoint_every
        try:
            refit = await self._publish(start)
            self.rollouts.admit()
            if self.records.last_step != start and (start or self.held_out):
                await self._report(refit)
            self._clock = time.monotonic()
            for step in range(start + 1, self.config.grpo.steps + 1):
                batch = await self._unless_stopped(self._accumulate(step))
                grad_norm = await self.on_learner(self.learner.step, batch.tokens)
                refit = await self._publish(step)
                self.rollouts.advance(batch.groups)
                await self._measure(batch, grad_norm)
                if every and self._is_due(every):
                    await self._checkpoint(refit)
                await self._report(refit)
        except Stopped:
            self.sender.close()
            await self._checkpoint(refit)
            raise
        finally:
            self.rollouts.close()
            await self._flush()

    async def _accumulate(self, step: int) -> Batch:
        """Learns from each group as it arrives, while the rest are still being sampled."""
        batch, packer = Batch(step), Packer(self.config.trainer.micro_batch_tokens)
        async for group in self.rollouts.batch():
            batch.groups.append(group)
            for pack in packer.add(group):
                batch.passes.append((pack, await self.on_learner(self.learner.accumulate, pack)))
        for pack in packer.flush():
            batch.passes.append((pack, await self.on_learner(self.learner.accumulate, pack)))
        return batch

    async def _publish(self, version: int) -> Report:
        return await self.sender.publish(version, self.learner.weights, self.on_learner)

    async def _measure(self, batch: Batch, grad_norm: float) -> None:
        await self.records.add_rollouts(batch)
        began, self._clock = self._clock, time.monotonic()
        self.metrics = {
            "step": batch.step,
            **batch.metrics(),
            "grad_norm": grad_norm,
            "time/step": self._clock - began,
            "time/exposed_generation": self.rollouts.waited,
            "fleet/replicas": len(self.fleet.serving),
            "prompts/skipped": self.rollouts.ledger.outcomes["skipped"],
            "prompts/failed": self.rollouts.ledger.outcomes["failed"],
        }
        self._non_finite = 0 if math.isfinite(grad_norm) else self._non_finite + 1
        if self._non_finite:
            log.warning("The gradient of step %d is not finite, so it was not applied", batch.step)
        if self._non_finite == MAX_NON_FINITE_IN_A_ROW:
            raise PacelineError(
                f"the gradient was not finite for {self._non_finite} steps in a row"
            )

    async def _report(self, refit: Report) -> None:
        scores = {}
        if self.held_out and self._is_due(self.config.eval.every):
            scores = await self._unless_stopped(
                evaluate(self.sampler, self.held_out, refit.version)
            )
            self._clock = time.monotonic()
        await self.records.add_metrics(self.metrics | scores, refit)
        self.checkpoints.check()

    async def _checkpoint(self, refit: Report) -> None:
        if refit.version > self._saved_step:
            await self._flush()
            ledger, self._saved_step = self.rollouts.ledger.state(), refit.version
            progress = Progress(refit.version, self.metrics, ledger, refit.checksum, self.identity)
            self.checkpoints.write(
                progress, await self.on_learner(Checkpoints.capture, self.learner)
            )

    async def _flush(self) -> None:
        await self.checkpoints.flush()
        await self.records.flush()

    def _is_due(self, every: int) -> bool:
        step = self.metrics["step"]
        return step in (0, self.config.grpo.steps) or (every > 0 and step % every == 0)

    async def _unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        """Only these waits can be cut short, so a stop always finds a whole step to save."""
        task, stop = asyncio.create_task(work), asyncio.create_task(self.stop.wait())
        await asyncio.wait([task, stop], return_when=asyncio.FIRST_COMPLETED)
        stop.cancel()
        if task.cancel():
            raise Stopped
        return task.result()
