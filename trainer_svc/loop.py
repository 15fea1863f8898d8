"""The training loop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from paceline.config import Config
from paceline.errors import Stopped, describe
from paceline.net.rpc import unless_stopped
from paceline.types import Prompt
from refit.sender import Sender
from trainer_svc.batching.batch import Batch
from trainer_svc.checkpoint.manager import CheckpointManager, CheckpointMetadata
from trainer_svc.fleet.router import Fleet
from trainer_svc.metrics.jsonl import Metrics, RunRecorder
from trainer_svc.rollouts.buffer import RolloutBuffer
from trainer_svc.rollouts.client import RolloutClient
from trainer_svc.rollouts.evaluation import sample_all, summary
from trainer_svc.step_lock import StepLock
from trainer_svc.train_step import TrainStep
from trainer_svc.workers.learner_group import LearnerGroup

log = logging.getLogger(__name__)


@dataclass
class Loop:
    config: Config
    learner: LearnerGroup
    on_learner: Callable[..., Awaitable[Any]]
    """Calls a function on the learner's thread."""
    rollouts: RolloutBuffer
    sender: Sender
    fleet: Fleet
    sampler: RolloutClient
    held_out: list[Prompt]
    records: RunRecorder
    checkpoints: CheckpointManager
    identity: dict[str, Any]
    stop: asyncio.Event
    metrics: Metrics = field(default_factory=lambda: {"step": 0})
    """Of the last finished step."""
    step_lock: StepLock = field(default_factory=StepLock)

    async def run(self) -> None:
        start = self._saved_step = self.metrics["step"]
        self._saved_at = time.monotonic()
        updates = TrainStep(self.config, self.learner, self.on_learner)
        self.sampler.on_group = self.records.timeline.add_group
        try:
            async with self.step_lock.updating():
                await self._publish(start)
                self.rollouts.admit()
            if self.records.last_step != start and (start or self.held_out):
                await self._report()
            self._clock = time.monotonic()
            for step in range(start + 1, self.config.grpo.steps + 1):
                # A stop cuts short only waits that change no weight, so it finds a whole step.
                groups = self.records.timeline.waiting(self.rollouts.batch())
                batch = await unless_stopped(self.stop, updates.gather(step, groups))
                await self._sit_out_pause()
                async with self.step_lock.updating():
                    learned = await updates.apply(batch)
                    await self._publish(step)
                    self.rollouts.advance(batch.groups)
                    await self._measure(batch, learned)
                    if self._checkpoint_is_due():
                        await self.checkpoint()
                await self._report()
                updates.check()
        except Stopped:
            await self._checkpoint_at_end()
            raise
        except Exception:
            await self._checkpoint_after_error()
            raise
        finally:
            self.rollouts.close()
            await self.step_lock.close()
            await self._flush()

    async def checkpoint(self) -> None:
        """Begins to write the last finished step, unless it has one. The caller holds the gate."""
        if (step := self.metrics["step"]) > self._saved_step:
            await self._flush()
            ledger, config = self.rollouts.ledger.state(), self.config.model_dump(mode="json")
            progress = CheckpointMetadata(
                step, self.metrics, ledger, self._refit.checksum, self.identity, config
            )
            self.checkpoints.write(progress, await self.on_learner(self.learner.capture))
            self._saved_step, self._saved_at = step, time.monotonic()

    def _checkpoint_is_due(self) -> bool:
        run, step = self.config.run, self.metrics["step"]
        # An older checkpoint must not stay the newest, or a resume would undo the run's end.
        if step == self.config.grpo.steps and self._saved_step:
            return True
        is_old = 0 < 60 * run.checkpoint_minutes <= time.monotonic() - self._saved_at
        return is_old or (run.checkpoint_every > 0 and self._is_due(run.checkpoint_every))

    async def _checkpoint_at_end(self) -> None:
        self.stop.set()
        self.rollouts.close()
        self.sender.close()
        async with self.step_lock.between_steps():
            await self.checkpoint()
        await self.checkpoints.flush()

    async def _checkpoint_after_error(self) -> None:
        """Saves the last whole step if it can. Its own failure must not hide the run's error."""
        try:
            await self._checkpoint_at_end()
        except Exception as error:
            log.warning("No last checkpoint could be written: %s", describe(error))
        else:
            if self._saved_step:
                log.warning("Step %d is saved: run.resume=true continues from it", self._saved_step)

    async def _sit_out_pause(self) -> None:
        while not self.step_lock.unpaused.is_set():
            began = time.monotonic()
            self.records.timeline.begin(None)
            await unless_stopped(self.stop, self.step_lock.unpaused.wait())
            self.records.timeline.begin("learn")
            self._clock += time.monotonic() - began

    async def _publish(self, version: int) -> None:
        self.records.timeline.begin("refit")
        self.fleet.newest = version
        self._refit = await self.sender.publish(version, self.learner.weights, self.on_learner)

    async def _measure(self, batch: Batch, learned: Metrics) -> None:
        await self.records.add_rollouts(batch)
        began, self._clock = self._clock, time.monotonic()
        outcomes = self.rollouts.ledger.outcomes
        self.metrics = {
            "step": batch.step,
            **batch.metrics(self.rollouts.filtered),
            **learned,
            "time/step": self._clock - began,
            "time/exposed_generation": self.rollouts.waited,
            "fleet/replicas": len(self.fleet.serving),
            **{f"prompts/{name}": outcomes[name] for name in ("filtered", "skipped", "failed")},
        }

    async def _report(self) -> None:
        scores = {}
        if self.held_out and self._is_due(self.config.eval.every):
            self.records.timeline.begin("eval")
            began = time.monotonic()
            groups = await unless_stopped(
                self.stop, sample_all(self.sampler, self.held_out, self._refit.version)
            )
            scores = summary(groups, self.config.eval) | {"time/eval": time.monotonic() - began}
            self._clock = time.monotonic()
        await self.records.add_metrics(self.metrics | scores, self._refit)
        self.checkpoints.check()

    async def _flush(self) -> None:
        await self.checkpoints.flush()
        await self.records.flush()

    def _is_due(self, every: int) -> bool:
        step = self.metrics["step"]
        return step in (0, self.config.grpo.steps) or (every > 0 and step % every == 0)
