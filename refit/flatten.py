"""Converts between named tensors and the flat bytes of a plan."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.weights import Weights
from refit.plan import Entry, Part, Plan


def views(plan: Plan, flat: Tensor) -> list[tuple[str, Tensor]]:
    """Returns every tensor of the plan as a view of `flat`."""
    return [(entry.name, entry.view(flat[entry.offset : entry.end])) for entry in plan.entries]


@torch.no_grad()
def flatten(plan: Plan, weights: Weights, flats: Mapping[Part, Tensor]) -> None:
    """Copies into each flat tensor the bytes of `weights` that the plan has in its part."""
    for (name, tensor), entry in zip(weights, plan.entries, strict=True):
        if (name, tensor.dtype, tensor.shape) != (entry.name, entry.dtype, entry.shape):
            raise PacelineError(f"{name} is not the tensor {entry.name} that the plan has here")
        data = None
        for part, flat in flats.items():
            for source, target in _overlaps(plan, entry, part):
                if data is None:
                    data = tensor.contiguous().view(-1).view(torch.uint8)
                flat[target].copy_(data[source], non_blocking=True)


def flatten_part(plan: Plan, read: Callable[[str], Tensor], part: Part) -> Tensor:
    """Returns the bytes of one part. It reads only the tensors that have some in it."""
    flat = torch.zeros(part.size, dtype=torch.uint8)
    for entry in plan.entries:
        for source, target in _overlaps(plan, entry, part):
            flat[target] = read(entry.name).view(-1).view(torch.uint8)[source]
    return flat


def _overlaps(plan: Plan, entry: Entry, part: Part) -> Iterator[tuple[slice, slice]]:
    """Yields where each run of bytes that both have lies in the tensor, and in the part."""
    for bucket in range(
        entry.offset - entry.offset % plan.bucket_size, entry.end, plan.bucket_size
    ):
        width = min(plan.bucket_size, plan.size - bucket) // plan.shares
        start = bucket + part.share * width
        origin = start - bucket // plan.shares + part.start  # It would be the part's byte 0.
        low = max(entry.offset, start, origin)
        high = min(entry.end, start + width, origin + part.size)
        if low < high:
            yield slice(low - entry.offset, high - entry.offset), slice(low - origin, high - origin)


def unflatten(plan: Plan, buckets: Iterable[Tensor], device: torch.device) -> Weights:
    """Yields each tensor once its last byte arrives, as a copy, because buckets are reused."""
    arriving = iter(buckets)
    bucket, start = torch.empty(0), 0
    for entry in plan.entries:
        data, filled = torch.empty(entry.size, dtype=torch.uint8, device=device), 0
        while filled < entry.size:
            while entry.offset + filled >= start + len(bucket):
                start += len(bucket)
                bucket = next(arriving)
            piece = bucket[entry.offset + filled - start : entry.end - start]
            data[filled : filled + len(piece)] = piece
            filled += len(piece)
        yield entry.name, entry.view(data)
    for _ in arriving:  # Padding counts towards the checksum.
        pass
