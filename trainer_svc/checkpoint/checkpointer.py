"""Decides when the run is checkpointed, and collects its state for that."""

import time
from dataclasses import dataclass
from typing import Any

from paceline.config import Config
from refit.sender import Sender
from trainer_svc.checkpoint.manager import CheckpointManager, CheckpointMetadata
from trainer_svc.metrics.jsonl import RunRecorder
from trainer_svc.rollouts.buffer import RolloutBuffer
from trainer_svc.train_step import TrainStep


@dataclass
class Checkpointer:
    """Saves the last finished step. Its callers hold the step lock."""

    config: Config
    manager: CheckpointManager
    identity: dict[str, Any]
    trainer: TrainStep
    rollouts: RolloutBuffer
    sender: Sender
    recorder: RunRecorder

    def __post_init__(self) -> None:
        self.saved_step, self._saved_at = self.rollouts.step, time.monotonic()

    async def save_if_due(self) -> None:
        step, every = self.rollouts.step, self.config.run.checkpoint_every
        is_stale = 0 < 60 * self.config.run.checkpoint_minutes <= time.monotonic() - self._saved_at
        # An older checkpoint must not stay the newest, or a resume would undo the run's end.
        is_final = step == self.config.grpo.steps and (every or self.saved_step)
        if is_stale or is_final or (every and step % every == 0):
            await self.save()

    async def save(self) -> None:
        """Begins to write a checkpoint in the background, unless the step has one."""
        if (step := self.rollouts.step) <= self.saved_step:
            return
        await self.manager.flush()
        await self.recorder.flush()
        assert self.sender.report
        metadata = CheckpointMetadata(
            step=step,
            metrics=self.recorder.latest,
            ledger=self.rollouts.ledger.state(),
            checksum=self.sender.report.checksum,
            identity=self.identity,
            config=self.config.model_dump(mode="json"),
        )
        self.manager.write(metadata, await self.trainer.on_learner(self.trainer.learner.capture))
        self.saved_step, self._saved_at = step, time.monotonic()
