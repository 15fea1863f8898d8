"""Defines the type in which weights pass between learners, refit and engines."""

from collections.abc import Iterable

from torch import Tensor

Weights = Iterable[tuple[str, Tensor]]


class SharedWeights(list[tuple[str, Tensor]]):
    """Lists tensors that never change, so an engine may compute with them and keep no copy."""
