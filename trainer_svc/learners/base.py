"""A learner holds the model and its optimizer. It is synchronous and lives on one thread."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from paceline.models.saving import Read
from paceline.models.weights import Weights
from paceline.types import Floats
from trainer_svc.batching.packing import MicroBatch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ForwardOutput:
    """What one forward pass found, for each target of its pack."""

    logprobs: Floats
    losses: Floats


class Learner(Protocol):
    """One rank's part. With several ranks, all make the same calls, with as many packs each."""

    dp_rank: int
    """Ranks with the same data-parallel rank take the same micro-batches."""
    is_sharded: bool
    """Whether `weights` needs every rank."""

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> list[ForwardOutput]:
        """Adds the gradient of the summed loss. Only a last pipeline stage has results."""

    def logprobs(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        """Of each pack's targets. Leaves the gradient alone."""

    def step(self, loss_denominator: int, lr: float | None = None) -> float:
        """Reduces the gradient, divides it by all ranks' `loss_denominator`, clips and updates.

        Returns its norm. If that is not finite, weights and optimizer stay as they were.
        """

    def weights(self) -> Weights:
        """What engines run: whole tensors in Transformers' names and order, one at a time."""

    def state(self) -> Weights:
        """Likewise the master weights and optimizer state. Any learner and layout loads it."""

    def load_state(self, read: Read) -> None: ...

    def tensors(self) -> Iterable[Tensor]:
        """All that it keeps on its device."""
