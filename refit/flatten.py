"""Converts between named tensors and the flat bytes of a plan."""

from collections.abc import Iterable

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.weights import Weights
from refit.plan import Plan


def views(plan: Plan, flat: Tensor) -> list[tuple[str, Tensor]]:
    """Returns every tensor of the plan as a view of `flat`."""
    return [(entry.name, entry.view(flat[entry.offset : entry.end])) for entry in plan.entries]


@torch.no_grad()
def flatten(plan: Plan, weights: Weights, flat: Tensor, start: int = 0) -> None:
    """Copies into `flat` those bytes of `weights` that the plan has from `start` on."""
    for (name, tensor), entry in zip(weights, plan.entries, strict=True):
        if (name, tensor.dtype, tensor.shape) != (entry.name, entry.dtype, entry.shape):
            raise PacelineError(f"{name} is not the tensor {entry.name} that the plan has here")
        low, high = max(entry.offset, start), min(entry.end, start + len(flat))
        if low < high:
            data = tensor.contiguous().view(-1).view(torch.uint8)
            if high - low < entry.size:
                data = data[low - entry.offset : high - entry.offset]
            flat[low - start : high - start].copy_(data, non_blocking=True)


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
