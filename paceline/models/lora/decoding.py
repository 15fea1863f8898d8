"""Makes adapters cheap in a decode step, where a tiny product costs as much as a small layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.models import patches
from paceline.models.lora.layers import LoraLinear, add_linear
from paceline.torch_utils.devices import side_stream


def adapted_projections(model: Any) -> patches.Replacements:
    """Does what `patches.merged_projections` does, for siblings of which some have an adapter.

    Each adapter also runs at the same time as its frozen weight's product.
    """
    alone = {(one, "__class__"): _LoraLinear for one in model.modules() if type(one) is LoraLinear}
    return patches.merged_projections(model, _MergedLoraLinear) | alone


class _LoraLinear(LoraLinear):
    def forward(self, x: Tensor) -> Tensor:
        return _adapted(x, self.weight, self.bias, *self.factors)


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
        return _adapted(hidden, self.weight, self.bias, self.a, self.b)


def _adapted(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if not x.is_cuda:
        return add_linear(F.linear(F.linear(x, a), b), x, weight, bias)
    frozen, delta = _side_by_side(x.flatten(0, -2), weight, a, b)
    rows = frozen + delta if bias is None else frozen + delta + bias
    return rows.to(x.dtype).unflatten(0, x.shape[:-1])


@torch.library.custom_op("paceline::side_by_side", mutates_args=())
def _side_by_side(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the frozen product in float32, so that it swallows no small delta, and that delta."""
    main = torch.cuda.current_stream()
    with side_stream(x.device, "adapters"):
        (side := torch.cuda.current_stream()).wait_stream(main)
        delta = F.linear(F.linear(x, a), b)
    frozen = torch.mm(x, weight.T, out_dtype=torch.float32)
    main.wait_stream(side)
    return frozen, delta


@_side_by_side.register_fake
def _(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    shape = x.shape[0], len(weight)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape)
