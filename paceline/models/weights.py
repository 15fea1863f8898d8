"""Defines the types in which weights pass between learners, refit and engines."""

from collections.abc import Callable, Iterable

from torch import Tensor

Weights = Iterable[tuple[str, Tensor]]
Read = Callable[[str], Tensor]
