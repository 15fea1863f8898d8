"""Joins the adapters of projections that share an input, such as q, k and v, for decoding."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from paceline.models import patches
from paceline.models.lora.layers import LoraLinear, add_linear


def merged_adapted_projections(model: Any) -> patches.Replacements:
    """Does what `patches.merged_projections` does, for siblings of which some have an adapter."""
    return patches.merged_projections(model, _MergedLoraLinear)


class _MergedLoraLinear(patches.MergedLinear):
    """Adds all siblings' adapters by two products: the A's stacked, and the B's on a diagonal.

    The factors become views of those two, so that a refit of them reaches a captured graph.
    """

    def __init__(self, linears: list[Any]) -> None:
        super().__init__(linears)
        adapted = [one for one in linears if isinstance(one, LoraLinear)]
        assert all(one.scale == 1 for one in adapted)
        rank, inputs = adapted[0].factors[0].shape
        a = self.weight.new_zeros(len(adapted) * rank, inputs)
        b = self.weight.new_zeros(len(self.weight), len(a))
        rows = dict(zip(linears, b.split(self._sizes), strict=True))
        for index, linear in enumerate(adapted):
            own = slice(index * rank, (index + 1) * rank)
            for factor, view in zip(linear.factors, (a[own], rows[linear][:, own]), strict=True):
                factor.data = view.copy_(factor.data)
        self.a, self.b = nn.Parameter(a, False), nn.Parameter(b, False)

    @staticmethod
    def takes(classes: set[type]) -> bool:
        return classes - {nn.Linear} == {LoraLinear}

    def forward(self, hidden: Tensor) -> Tensor:
        delta = F.linear(F.linear(hidden, self.a), self.b)
        return add_linear(delta, hidden, self.weight, self.bias)
