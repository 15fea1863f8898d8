"""A checksum that runs at memory speed, with the same result on a CPU and a GPU.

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


class Checksum:
    def __init__(self) -> None:
        self._sums: list[Tensor] = []

    def update(self, bucket: Tensor) -> None:
        """Does not wait for the device."""
        words = bucket.view(torch.int64).view(-1, BUCKET_ALIGNMENT // 8)
        rows = words.sum(1) + torch.arange(len(words), device=words.device) * _ODD
        for _ in range(2):
            rows = (rows ^ (rows >> 32)) * _ODD
        self._sums += [words.sum(0), rows.sum(0, keepdim=True)]

    def hexdigest(self) -> str:
        sums = torch.cat(self._sums).cpu().numpy()
        return hashlib.blake2b(sums.tobytes(), digest_size=16).hexdigest()


def checksum(plan: Plan, flat: Tensor) -> str:
    total = Checksum()
    for bucket in flat.split(plan.bucket_size):
        total.update(bucket)
    return total.hexdigest()
