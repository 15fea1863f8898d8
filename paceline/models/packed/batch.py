"""Defines the three ways in which the tokens of a flat batch may mix, and who provides them."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from torch import Tensor

from paceline.kernels.attention import AttentionOptions
from paceline.kernels.scan import ScanInputs


class Batch(Protocol):
    """Knows which tokens of a flat batch belong to which sequence. Tokens are each first axis."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor: ...

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor: ...

    def scan(self, inputs: ScanInputs) -> Tensor: ...


class ForwardContext(NamedTuple):
    """What layers need of the forward pass under way. Not all models hand arguments down."""

    batch: Batch
    bidirectional_spans: Sequence[tuple[int, int]] = ()
    only_in_windows: bool = False
    """Whether the spans are causal in layers without a window."""


FORWARD_CONTEXT: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)


@contextlib.contextmanager
def forward_context(context: ForwardContext | None) -> Iterator[None]:
    token = FORWARD_CONTEXT.set(context)
    try:
        yield
    finally:
        FORWARD_CONTEXT.reset(token)
