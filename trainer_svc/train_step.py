"""Turns a step's groups into one update of the weights, or several."""

import logging
import math
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.types import Group
from trainer_svc.algorithm.losses import loss_weight
from trainer_svc.algorithm.lr_schedule import learning_rate
from trainer_svc.batching.batch import Batch
from trainer_svc.batching.packing import MicroBatch, Packer
from trainer_svc.workers.learner_group import LearnerGroup

log = logging.getLogger(__name__)

MAX_NON_FINITE_IN_A_ROW = 5


@dataclass
class TrainStep:
    config: Config
    learner: LearnerGroup
    on_learner: Callable[..., Awaitable[Any]]
    """Calls a function on the learner's thread."""
    _non_finite: int = 0

    async def gather(self, step: int, groups: AsyncIterator[Group]) -> Batch:
        """Works on each group while the rest are still being sampled. Changes no weight."""
        batch, packer = Batch(step), Packer(self.config)
        size = self.config.grpo.prompts_per_step // self.config.algorithm.minibatches
        chunk: list[MicroBatch] = []
        async for group in groups:
            if len(batch.groups) % size == 0:
                batch.minibatches.append([])
            batch.groups.append(group)
            is_last = len(batch.groups) % size == 0
            chunk += [*packer.add(group), *(packer.flush() if is_last else ())]
            # Whole rounds, while there is a choice: in a broken one, some ranks would idle.
            if count := len(chunk) - (0 if is_last else len(chunk) % self.learner.num_microbatches):
                await self._begin(batch, chunk[:count])
                del chunk[:count]
        return batch

    async def _begin(self, batch: Batch, micro_batches: list[MicroBatch]) -> None:
        batch.minibatches[-1] += micro_batches
        if len(batch.minibatches) == 1:
            results = await self.on_learner(self.learner.accumulate, micro_batches)
            batch.summed_loss += sum(float(result.losses.sum()) for result in results)
            logprobs = [result.logprobs for result in results]
        elif self.config.algorithm.correction != "ratio":
            logprobs = await self.on_learner(self.learner.logprobs, micro_batches)
        else:
            return
        for micro_batch, found in zip(micro_batches, logprobs, strict=True):
            micro_batch.start_logprobs = found

    async def apply(self, batch: Batch) -> dict[str, float]:
        """Updates the weights, and returns the step's metrics of learning."""
        lr, losses, norms = learning_rate(self.config, batch.step), [], []
        trained = 0
        for index, micro_batches in enumerate(batch.minibatches * self.config.algorithm.passes):
            summed = await self._accumulate(micro_batches) if index else batch.summed_loss
            lengths = [
                len(completion.tokens)
                for micro_batch in micro_batches
                for completion in micro_batch.completions
            ]
            loss_denominator = sum(loss_weight(self.config, length)[1] for length in lengths)
            # With nothing to learn from, momentum alone must not move the weights.
            norms.append(
                await self.on_learner(self.learner.step, loss_denominator, lr)
                if micro_batches
                else 0.0
            )
            losses.append(summed / max(loss_denominator, 1))
            trained += sum(lengths) if math.isfinite(norms[-1]) else 0
            self._watch(batch.step, norms[-1])
        if not any(batch.minibatches):
            log.warning("Step %d has no completion with a reward to learn from", batch.step)
        return {
            "loss": sum(losses) / len(losses),
            "grad_norm": statistics.fmean(norms),
            "lr": lr,
            "tokens/trained": trained,
        }

    def check(self) -> None:
        """Raises if gradients keep failing. It is for between steps, where a run can be saved."""
        if self._non_finite >= MAX_NON_FINITE_IN_A_ROW:
            raise PacelineError(f"the gradient was not finite {self._non_finite} times in a row")

    async def _accumulate(self, micro_batches: list[MicroBatch]) -> float:
        results = (
            await self.on_learner(self.learner.accumulate, micro_batches) if micro_batches else []
        )
        return sum(float(result.losses.sum()) for result in results)

    def _watch(self, step: int, norm: float) -> None:
        self._non_finite = 0 if math.isfinite(norm) else self._non_finite + 1
        if self._non_finite:
            log.warning("A gradient of step %d is not finite, so it was not applied", step)
