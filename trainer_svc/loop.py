"""Runs asynchronous GRPO: `Loop._train` is the whole algorithm."""

import asyncio
import logging
from dataclasses import dataclass

from paceline.errors import Stopped, describe
from paceline.net.rpc import unless_stopped
from refit.sender import Report, Sender
from trainer_svc.checkpoint.checkpointer import Checkpointer
from trainer_svc.evaluator import Evaluator
from trainer_svc.metrics.jsonl import RunRecorder
from trainer_svc.rollouts.buffer import RolloutBuffer
from trainer_svc.step_lock import StepLock
from trainer_svc.train_step import TrainStep

log = logging.getLogger(__name__)


@dataclass
class Loop:
    """Trains on groups as the fleet samples them, and syncs each step's weights to the fleet."""

    rollouts: RolloutBuffer
    trainer: TrainStep
    sender: Sender
    evaluator: Evaluator
    checkpointer: Checkpointer
    recorder: RunRecorder
    step_lock: StepLock
    stop: asyncio.Event

    async def _train(self) -> None:
        for step in range(self.rollouts.step + 1, self.trainer.config.grpo.steps + 1):
            groups = self.rollouts.next_batch()  # They arrive one by one, at most max_lag old.
            # A stop cuts short only waits that change no weight, so it finds a whole step.
            batch = await unless_stopped(self.stop, self.trainer.forward_backward(step, groups))
            await self._wait_while_paused()
            async with self.step_lock.updating():
                stats = await self.trainer.optimizer_step(batch)
                refit = await self.publish(step)
                self.rollouts.advance(batch.groups)
                await self.recorder.finish_step(batch, stats, self.rollouts.stats())
                await self.checkpointer.save_if_due()
            self.recorder.log(refit, await self.evaluator.start_if_due(refit))
            self.evaluator.check()
            self.checkpointer.manager.check()
            self.trainer.check()

    async def publish(self, version: int) -> Report:
        """Snapshots the weights as `version`. Sending them goes on in the background."""
        self.recorder.timeline.begin("refit")
        trainer = self.trainer
        return await self.sender.publish(version, trainer.learner.weights, trainer.on_learner)

    async def run(self) -> None:
        """Trains to the last step. After a stop or an error, it checkpoints and then raises."""
        try:
            await self._start()
            await self._train()
        except Stopped:
            await self._checkpoint_at_end()
            raise
        except Exception:
            await self._checkpoint_after_error()
            raise
        finally:
            self.rollouts.close()
            await self.step_lock.close()
            await self.checkpointer.manager.flush()
            await self.recorder.flush()

    async def _start(self) -> None:
        """Publishes the initial weights, and logs their step unless an earlier start did."""
        step = self.rollouts.step
        async with self.step_lock.updating():
            refit = await self.publish(step)
            self.rollouts.admit()
        if self.recorder.logged_step != step and (step or self.evaluator.prompts):
            self.recorder.log(refit, await self.evaluator.start_if_due(refit))
        self.recorder.timeline.lap()

    async def _wait_while_paused(self) -> None:
        while not self.step_lock.unpaused.is_set():
            with self.recorder.timeline.paused():
                await unless_stopped(self.stop, self.step_lock.unpaused.wait())

    async def _checkpoint_at_end(self) -> None:
        self.stop.set()
        self.rollouts.close()
        self.sender.close()
        async with self.step_lock.between_steps():
            await self.checkpointer.save()
        await self.checkpointer.manager.flush()

    async def _checkpoint_after_error(self) -> None:
        """Saves the last whole step if it can. Its own failure must not hide the run's error."""
        try:
            await self._checkpoint_at_end()
        except Exception as error:
            log.warning("No last checkpoint could be written: %s", describe(error))
        else:
            if step := self.checkpointer.saved_step:
                log.warning("Step %d is saved: run.resume=true continues from it", step)
