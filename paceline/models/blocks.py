"""Describes a rank's share of a tensor, in a way that does not depend on how ranks split it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

from torch import Tensor


class Block(NamedTuple):
    """Holds the `values` that lie in the tensor `name`, of this `shape`, from `start` on."""

    name: str
    shape: tuple[int, ...]
    start: tuple[int, ...]
    values: Tensor

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, tuple(tensor.shape), (0,) * tensor.ndim, tensor)

    @property
    def where(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.start, self.values.shape, strict=True))

    def narrow(self, axis: int, offset: int, length: int) -> Self:
        start = tuple(a + offset * (n == axis) for n, a in enumerate(self.start))
        return self._replace(start=start, values=self.values.narrow(axis, offset, length))

    def stored_in(self, span: slice) -> Iterator[Self]:
        """Yields the parts whose values lie in a span of their storage, which may end mid-row."""
        sizes, strides = self.values.shape, self.values.stride()
        first = int(self.values.storage_offset())
        last = first + sum((n - 1) * stride for n, stride in zip(sizes, strides, strict=True))
        if last < span.start or span.stop <= first or not self.values.numel():
            return
        if span.start <= first and last < span.stop:
            yield self
            return
        axis = next(axis for axis, size in enumerate(sizes) if size > 1)
        rows = [
            (end - first) // strides[axis] + n for end in (span.start, span.stop) for n in (0, 1)
        ]
        cuts = sorted({0, sizes[axis], *(row for row in rows if 0 < row < sizes[axis])})
        for low, high in itertools.pairwise(cuts):
            yield from self.narrow(axis, low, high - low).stored_in(span)
