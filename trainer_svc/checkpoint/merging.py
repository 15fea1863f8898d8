"""Merges adapters into the initial model, for saving."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from paceline.models.initial_blocks import InitialTensors
from paceline.models.lora.layout import A, AdapterLayout, B
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights

_DROPPED = 1 << 16
"""bfloat16 is float32 without its low 16 bits, which take this many values."""


@torch.no_grad()
def merged_weights(
    spec: ModelSpec, layout: AdapterLayout, factors: Mapping[str, Tensor]
) -> Weights:
    """Yields every tensor of the model, one at a time. It computes on the factors' device."""
    initial, targets = InitialTensors(spec), {target.weight: target for target in layout.targets}
    for name in initial.likes:
        frozen = initial.read(name)
        if target := targets.get(name):
            a, b = (factors[target.layer + end].to(frozen.dtype).float() for end in (A, B))
            merged = (a.mT @ b.mT if target.is_transposed else b @ a).mul_(layout.scale)
            merged += frozen.to(merged.device)
            is_exact = frozen.dtype == torch.float32
            yield name, merged if is_exact else round_stochastically(merged, name)
        else:
            yield name, frozen


def round_stochastically(matrix: Tensor, seed: str) -> Tensor:
    """Rounds float32 to bfloat16, up or down by chance, so that each value is right on average.

    Rounding to the nearest would undo each update of under half a step, and most are that small.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    # A row's draw plus a column's is uniform and pairwise independent, which is all a sum needs.
    of_rows, of_columns = (
        torch.randint(_DROPPED, shape, generator=generator, dtype=torch.int32).to(matrix.device)
        for shape in ((*matrix.shape[:-1], 1), matrix.shape[-1:])
    )
    bits = (of_rows + of_columns).bitwise_and_(_DROPPED - 1).add_(matrix.view(torch.int32))
    return bits.bitwise_and_(-_DROPPED).view(torch.float32).bfloat16()
