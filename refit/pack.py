"""Between named tensors and the flat bytes of a plan."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.weights import Weights
from refit.plan import Plan


def views(plan: Plan, flat: Tensor) -> list[tuple[str, Tensor]]:
    """Every tensor of the plan, over `flat`."""
    return [(entry.name, entry.view(flat[entry.offset : entry.end])) for entry in plan.entries]


@torch.no_grad()
def pack(plan: Plan, weights: Weights, flat: Tensor, start: int = 0) -> None:
    """Copies into `flat` those bytes of `weights` that the plan has from `start` on."""
    for (name, tensor), entry in zip(weights, plan.entries, strict=True):
        if (name, tensor.dtype, tensor.shape) != (entry.name, entry.dtype, entry.shape):
            raise PacelineError(f"{name} is not the tensor {entry.name} that the plan has here")
        low, high = max(entry.offset, start), min(entry.end, start + len(flat))
        if low < high:
            data = tensor.contiguous().view(-1).view(torch.uint8)
            own = (
                data if high - low == entry.size else data[low - entry.offset : high - entry.offset]
            )
            flat[low - start : high - start].copy_(own, non_blocking=True)


def unpack(plan: Plan, buckets: Iterable[Tensor], device: torch.device) -> Weights:
    """Each tensor as soon as its last byte arrives. Buckets are reused, so each is a copy."""
    arriving: Iterator[Tensor] = iter(buckets)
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
