"""Defines what a user's own loss function gets. See `algorithm.loss` in docs/algorithms.md."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paceline.errors import PacelineError
from paceline.plugins.loader import load_function

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of one micro-batch, whole completions end to end. Each is [tokens]."""

    logprobs: "Tensor"
    """These come from the weights being trained, and have a gradient."""
    old_logprobs: "Tensor"
    """The importance ratio is taken against these: see `algorithm.correction`."""
    sampler_logprobs: "Tensor"
    advantages: "Tensor"
    completion: "Tensor"
    """This says which completion each token belongs to, counted from 0."""
    entropy: "Tensor | None" = None
    """It has a gradient. A user's own loss always gets it."""
    reference_logprobs: "Tensor | None" = None
    """These come from the initial model, if `algorithm.kl` is above 0."""

    def completion_sum(self, values: "Tensor") -> "Tensor":
        """Gives each token the sum of `values` over its completion."""
        return values.new_zeros(len(values)).index_add(0, self.completion, values)[self.completion]

    def completion_mean(self, values: "Tensor") -> "Tensor":
        return self.completion_sum(values) / self.completion_sum(values.new_ones(len(values)))


Loss = Callable[[Tokens], "Tensor"]
"""A loss function returns the loss of each token."""


def load_loss(spec: str) -> Loss:
    function, _ = load_function(spec, "algorithm.loss")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise PacelineError(f"algorithm.loss: {spec} must take one argument, the tokens") from None
    return function
