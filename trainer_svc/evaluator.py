"""Decides when the held-out prompts are scored, and on which replicas."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass

from paceline.config import Config
from paceline.errors import Stopped
from paceline.net.rpc import unless_stopped
from paceline.types import Prompt
from refit.sender import Report
from trainer_svc.checkpoint.best import BestCheckpoint
from trainer_svc.checkpoint.checkpointer import Checkpointer
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle
from trainer_svc.metrics.jsonl import Metrics
from trainer_svc.rollouts.client import PromptFailedError, RolloutClient
from trainer_svc.rollouts.evaluation import sample_all, summary
from trainer_svc.step_lock import StepLock

log = logging.getLogger(__name__)

REPLICAS_FOR_ONE_RESERVED = 4


@dataclass
class Evaluator:
    """Evaluates before the first step, after the last, and every `eval.every` steps.

    Training goes on meanwhile if some replicas can stay behind on the version that is scored.
    """

    config: Config
    client: RolloutClient
    prompts: list[Prompt]
    stop: asyncio.Event
    fleet: Fleet
    checkpointer: Checkpointer
    step_lock: StepLock
    best: BestCheckpoint | None = None

    def __post_init__(self) -> None:
        self._running: asyncio.Task[Metrics] | None = None
        self._error: Exception | None = None
        self._is_owed = False  # An evaluation in the background has come to nothing.

    async def start_if_due(self, refit: Report) -> asyncio.Task[Metrics] | None:
        """Returns the task that scores the refit's version, once a newer one may be published."""
        step, every, timeline = refit.version, self.config.eval.every, self.client.timeline
        is_at_an_end = step in (0, self.config.grpo.steps)
        if not (self.prompts and (is_at_an_end or self._is_owed or (every and step % every == 0))):
            return None
        timeline.begin("eval")
        if self._running:
            await self._running
            self.check()
        if self.best:
            async with self.step_lock.between_steps():
                await self.checkpointer.save()
        if not (is_at_an_end or self._is_owed) and (reserved := await self._to_reserve(step)):
            held = contextlib.ExitStack()
            held.enter_context(self.checkpointer.sender.holding([one.name for one in reserved]))
            held.enter_context(self.fleet.reserving(reserved))
            self._running = asyncio.create_task(self._score_in_the_background(step, held))
        else:
            self._running, self._is_owed = asyncio.create_task(self._score(step)), False
            await self._running
        timeline.lap()
        return self._running

    def check(self) -> None:
        """Raises the error of an evaluation in the background."""
        if self._error:
            raise self._error

    async def _to_reserve(self, version: int) -> list[ReplicaHandle]:
        """Returns the replicas that are to stay on `version`, if any can be spared."""
        fleet = self.fleet
        if len(fleet.serving) < 2 or self.config.rollout.time_shared:
            return []
        # Those that the last evaluation held back count too. A refit's deadline bounds the wait.
        caught_up = fleet.wait_until(lambda: all(one.version == version for one in fleet.serving))
        await unless_stopped(self.stop, caught_up)
        ready = sorted(fleet.serving, key=lambda one: one.load)
        count = max(1, len(ready) // REPLICAS_FOR_ONE_RESERVED) if len(ready) > 1 else 0
        return ready[:count]

    async def _score(self, step: int) -> Metrics:
        began = time.monotonic()
        groups = await unless_stopped(self.stop, sample_all(self.client, self.prompts, step))
        scores = summary(groups, self.config) | {"time/eval": time.monotonic() - began}
        if self.best:  # Any later checkpoint waits for this step's row, so this one is still there.
            await self.checkpointer.manager.flush()
            self.best.judge(step, scores)
        return scores

    async def _score_in_the_background(self, step: int, held: contextlib.ExitStack) -> Metrics:
        """Never raises, as the rows of later steps, and so their checkpoints, wait for it."""
        try:
            with held:
                return await self._score(step)
        except Stopped:
            log.warning("The run is ending, so step %d is not evaluated", step)
        except PromptFailedError as error:
            log.warning("Step %d cannot be evaluated, so the next one will be: %s", step, error)
            self._is_owed = True
        except Exception as error:
            self._error = error
        return {}
