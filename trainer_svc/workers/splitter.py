"""Splits the micro-batches that a GPU's memory cannot hold, and tries them again."""

import gc
import logging
import sys
from collections.abc import Callable
from dataclasses import astuple
from typing import TypeVar

import numpy as np
import torch

from paceline.errors import PacelineError, first_line
from paceline.types import Floats
from trainer_svc.batching.packing import MicroBatch, repacked
from trainer_svc.learners.base import ForwardOutput, Learner

log = logging.getLogger(__name__)

T = TypeVar("T")


class Splitter:
    """Runs a learner's passes, which must hold no collective, as only this rank would try again."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._budget = learner, sys.maxsize
        self.accumulated: list[MicroBatch] = []
        """The micro-batches in the gradient. Clear it along with the gradient."""

    def accumulate(self, micro_batches: list[MicroBatch]) -> list[ForwardOutput]:
        self.accumulated += micro_batches
        wanted = micro_batches
        while (found := self._attempt(self._learner.accumulate, wanted)) is None:
            # A backward pass that was cut short has added to some gradients, so all start anew.
            self._learner.clear_gradient()
            wanted = self.accumulated
        return [_joined(parts) for parts in found[len(found) - len(micro_batches) :]]

    def logprobs(self, micro_batches: list[MicroBatch]) -> list[Floats]:
        while (found := self._attempt(self._learner.logprobs, micro_batches)) is None:
            pass
        return [np.concatenate(parts) for parts in found]

    def _attempt(
        self, run: Callable[[list[MicroBatch]], list[T]], micro_batches: list[MicroBatch]
    ) -> list[list[T]] | None:
        """Returns the results of each one's parts, or None once it has lowered the budget."""
        found: list[list[T]] = []
        try:
            for micro_batch in micro_batches:
                found.append([])
                for part in self._parts(micro_batch):
                    found[-1] += run([part])
            return found
        except torch.OutOfMemoryError as error:
            if len(part.completions) == 1:
                raise PacelineError(
                    f"one sequence of {part.size} tokens does not fit in memory: set "
                    f"trainer.recompute or trainer.context_parallel ({first_line(error)})"
                ) from None
        self._budget = part.size * 2 // 3
        log.warning(
            "A micro-batch of %d tokens ran out of memory, so those over %d are now split. Lower "
            "trainer.micro_batch_tokens to that", part.size, self._budget,
        )  # fmt: skip
        gc.collect()  # Only outside `except` can the failed pass's tensors be freed.
        torch.cuda.empty_cache()
        return None

    def _parts(self, micro_batch: MicroBatch) -> list[MicroBatch]:
        if micro_batch.size <= self._budget or len(micro_batch.completions) == 1:
            return [micro_batch]
        parts = repacked([micro_batch], self._budget)
        if micro_batch.start_logprobs is not None:
            ends = np.cumsum([len(part.targets()) for part in parts])
            for part, own in zip(parts, np.split(micro_batch.start_logprobs, ends), strict=False):
                part.start_logprobs = own
        return parts


def _joined(parts: list[ForwardOutput]) -> ForwardOutput:
    return ForwardOutput(*map(np.concatenate, zip(*map(astuple, parts), strict=True)))
