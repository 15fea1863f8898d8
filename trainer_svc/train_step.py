"""Turns a step's groups into one update of the weights, or several."""

import logging
import math
import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass

import numpy as np

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.types import Advantage, Completion, Group
from trainer_svc.algorithm.advantages import completion_advantages
from trainer_svc.algorithm.losses import loss_denominator
from trainer_svc.algorithm.lr_schedule import learning_rate
from trainer_svc.batch import Batch
from trainer_svc.batching.balancer import Balancer
from trainer_svc.batching.packing import MicroBatch, Packer
from trainer_svc.learners.base import ForwardOutput
from trainer_svc.workers.learner_group import LearnerGroup
from trainer_svc.workers.thread import OnLearner

log = logging.getLogger(__name__)

MAX_NON_FINITE_IN_A_ROW = 5


@dataclass
class TrainStep:
    """Computes a step's gradient as its groups arrive, and applies it."""

    config: Config
    learner: LearnerGroup
    on_learner: OnLearner
    _non_finite: int = 0

    def __post_init__(self) -> None:
        self._environments = self.config.by_environment()
        self._longest = self.config.longest_completion

    async def forward_backward(self, step: int, groups: AsyncIterator[Group]) -> Batch:
        """Works on each group while the rest are still being sampled. Changes no weight."""
        batch, packer = Batch(step), Packer(self.config.trainer.micro_batch_tokens)
        minibatch_size = self.config.grpo.prompts_per_step // self.config.algorithm.minibatches
        balancer = Balancer(self.learner.num_microbatches, self.learner.pair_cost)
        async for group in groups:
            if len(batch.groups) % minibatch_size == 0:
                batch.minibatches.append([])
            ready = balancer.add(packer.add(group.prompt, self._add_group(batch, group)))
            if len(batch.groups) % minibatch_size == 0:
                ready += balancer.add(packer.flush()) + balancer.flush()
            if ready:
                await self._first_pass(batch, ready)
        return batch

    def _add_group(self, batch: Batch, group: Group) -> list[tuple[Completion, Advantage]]:
        """Returns each of the group's completions that enters the loss, with its advantage."""
        advantages = completion_advantages(self._environments[group.prompt.environment], group)
        batch.groups.append(group)
        batch.advantages.append([None if a is None else float(np.mean(a)) for a in advantages])
        return [(c, a) for c, a in zip(group.completions, advantages, strict=True) if a is not None]

    async def _first_pass(self, batch: Batch, micro_batches: list[MicroBatch]) -> None:
        """Accumulates the first minibatch's gradient. Later ones need at most their logprobs."""
        batch.minibatches[-1] += micro_batches
        if len(batch.minibatches) == 1:
            outputs = await self._accumulate(batch, micro_batches)
            batch.summed_loss += sum(float(output.losses.sum()) for output in outputs)
            logprobs = [output.logprobs for output in outputs]
        elif self.config.algorithm.correction != "ratio":
            logprobs = await self.on_learner(self.learner.logprobs, micro_batches)
        else:
            return
        for micro_batch, found in zip(micro_batches, logprobs, strict=True):
            micro_batch.start_logprobs = found

    async def _accumulate(
        self, batch: Batch, micro_batches: list[MicroBatch]
    ) -> list[ForwardOutput]:
        outputs = await self.on_learner(self.learner.accumulate, micro_batches)
        batch.outputs += outputs
        return outputs

    async def optimizer_step(self, batch: Batch) -> dict[str, float]:
        """Updates the weights once for each minibatch of each pass, and returns the metrics."""
        step = batch.step
        lr = learning_rate(self.config.trainer, step, self.config.grpo.steps)
        algorithm, longest = self.config.algorithm, self._longest
        losses, norms, trained_tokens = [], [], 0
        for index, micro_batches in enumerate(batch.minibatches * algorithm.passes):
            lengths = [len(c.tokens) for micro in micro_batches for c in micro.completions]
            denominator = loss_denominator(algorithm, lengths, longest)
            summed_loss, norm = 0.0 if index else batch.summed_loss, 0.0
            if micro_batches:  # With nothing to learn from, momentum must not move the weights.
                if index:
                    outputs = await self._accumulate(batch, micro_batches)
                    summed_loss = sum(float(output.losses.sum()) for output in outputs)
                norm = await self.on_learner(self.learner.step, denominator, lr)
            losses.append(summed_loss / max(denominator, 1))
            norms.append(norm)
            if math.isfinite(norm):
                trained_tokens += sum(lengths)
                self._non_finite = 0
            else:
                self._non_finite += 1
                log.warning("A gradient of step %d is not finite, so it was not applied", step)
        if not any(batch.minibatches):
            log.warning("Step %d has no completion with a reward to learn from", step)
        return {
            "loss": sum(losses) / len(losses),
            "grad_norm": statistics.fmean(norms),
            "lr": lr,
            "tokens/trained": trained_tokens,
            **self._policy_metrics(batch.outputs),
        }

    def _policy_metrics(self, outputs: list[ForwardOutput]) -> dict[str, float]:
        """Returns means over the tokens of every forward pass of the step."""
        algorithm, parts = self.config.algorithm, {}
        if outputs and not algorithm.loss:  # A user's own loss clips as it likes.
            parts["clip_fraction"] = [output.is_clipped for output in outputs]
        if outputs and algorithm.kl:
            parts["kl"] = [output.reference_kl for output in outputs]
        return {name: float(np.concatenate(values).mean()) for name, values in parts.items()}

    def check(self) -> None:
        """Raises if gradients keep failing. It is for between steps, where a run can be saved."""
        if self._non_finite >= MAX_NON_FINITE_IN_A_ROW:
            raise PacelineError(f"the gradient was not finite {self._non_finite} times in a row")
