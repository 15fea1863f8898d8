"""Defines the type in which weights pass between learners, refit and engines."""

from collections.abc import Iterable

from torch import Tensor

Weights = Iterable[tuple[str, Tensor]]
