"""The ways in which a payload's bytes reach a receiver."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from torch import Tensor


class Transport(Protocol):
    """The receiving end of one transfer."""

    def buckets(self, size: int, bucket_size: int) -> Iterator[Tensor]:
        """Blocks for each bucket of a payload. A bucket is valid until the next is asked for."""

    def abort(self) -> None:
        """From any thread: makes `buckets` raise soon. Nothing is written to them afterwards."""


def bucket_sizes(size: int, bucket_size: int) -> list[int]:
    return [min(bucket_size, size - start) for start in range(0, size, bucket_size)]


class ByteSource(Protocol):
    """A run of bytes, as a flat tensor is. Each piece may have to be waited for."""

    def __len__(self) -> int: ...

    def split(self, size: int, /) -> Iterable[Tensor]: ...
