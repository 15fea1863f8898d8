"""A learner holds the model and its optimizer. It is synchronous and lives on one thread."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from paceline.models.blocks import Block
from paceline.models.weights import Weights
from paceline.types import Floats
from trainer_svc.batching.packing import MicroBatch


@dataclass(frozen=True)
class ForwardOutput:
    """Holds what a forward pass found for each target token of a micro-batch."""

    logprobs: Floats
    losses: Floats  # Weighted, but not yet divided by the batch's denominator.
    is_clipped: Floats
    reference_kl: Floats


class Learner(Protocol):
    """Trains one rank's part. All ranks make the same calls, with as many micro-batches."""

    dp_rank: int  # Ranks with the same data-parallel rank take the same micro-batches.
    is_sharded: bool  # If it is, `weights` needs every rank.
    frozen_buffer: Tensor | None  # LoRA's frozen weights, if they lie as `frozen_plan` says.

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> list[ForwardOutput]:
        """Adds the gradient of the summed loss. Only a last pipeline stage has results."""

    def logprobs(self, micro_batches: Sequence[MicroBatch]) -> list[Floats]:
        """Returns the logprobs of each micro-batch's targets, and leaves the gradient alone."""

    def step(self, loss_denominator: int, lr: float | None = None) -> float:
        """Reduces the gradient, divides it by all ranks' `loss_denominator`, clips and updates.

        Returns its norm. If that is not finite, weights and optimizer stay as they were.
        """

    def clear_gradient(self) -> None:
        """Drops what was accumulated since the last step, even by a pass that failed."""

    def weights(self) -> Weights:
        """Yields what engines run: whole tensors, in Transformers' names and order.

        Under LoRA they are the adapters alone.
        """

    def state(self) -> Iterable[Block]:
        """Yields this rank's share of the master weights and the optimizer's state.

        The ranks' shares make up each tensor exactly once, under Transformers' names.
        """

    def load_state(self, fill: Callable[[Block], None]) -> None:
        """Has `fill` overwrite each block that this rank holds, and updates the model from them."""

    def tensors(self) -> Iterable[Tensor]:
        """Yields every tensor that the learner keeps on its device, for offloading."""
