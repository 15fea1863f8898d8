"""Computes a checksum at memory speed, with the same result on a CPU and a GPU.

Each bucket is read as rows of 128 64-bit words. Its column sums catch any changed word. Its row
sums, scrambled together with the row's number, catch moved rows and changes that cancel within a
column. BLAKE2 over the buckets' sums, in order, catches reordered and repeated buckets.
It guards against faults, not against an adversary.
"""

import hashlib

import torch
from torch import Tensor

from refit.plan import BUCKET_ALIGNMENT, Plan

_ODD = 0x2545F4914F6CDD1D
# Every torch call must win the GIL back from a busy engine, so few calls are made.
_BUCKETS_AT_ONCE = 16


class Checksum:
    """Accumulates the sums of buckets on their device, and hashes them at the end."""

    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def update(self, data: Tensor, buckets: int = 1) -> None:
        """Adds `data`, which holds `buckets` buckets of one size. Does not wait for the device."""
        words = data.view(torch.int64).view(buckets, -1, BUCKET_ALIGNMENT // 8)
        rows = words.sum(2).add_(torch.arange(words.shape[1], device=words.device), alpha=_ODD)
        for _ in range(2):
            rows.bitwise_xor_(rows >> 32).mul_(_ODD)
        self._sums.append(torch.cat([words.sum(1), rows.sum(1, keepdim=True)], 1))

    def sums(self) -> bytes:
        return torch.cat(self._sums).cpu().numpy().tobytes() if self._sums else b""

    def hexdigest(self) -> str:
        return digest(self.sums())


def digest(sums: bytes) -> str:
    return hashlib.blake2b(sums, digest_size=16).hexdigest()


def bucket_sums(plan: Plan, flat: Tensor, device: torch.device) -> bytes:
    """Sums consecutive buckets on `device`. The sums of all parts join into the version's."""
    total, whole = Checksum(), len(flat) - len(flat) % plan.bucket_size
    at_once = _BUCKETS_AT_ONCE if flat.device == device else 1
    for batch in flat[:whole].split(at_once * plan.bucket_size) if whole else ():
        total.update(batch.to(device, non_blocking=True), len(batch) // plan.bucket_size)
    if whole < len(flat):
        total.update(flat[whole:].to(device, non_blocking=True))
    return total.sums()
