"""Applies adapters beside vLLM's linear layers, from buffers that its CUDA graphs can hold.

vLLM's own LoRA serves many adapters at once, from files, in some families and at some ranks. This
serves one, for any model whose weights vLLM's loaders only split, join and reorder.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.lora.layout import A, AdapterLayout
from paceline.models.weights import Weights
from rollout_svc.engines.vllm.loader import Loader
from rollout_svc.engines.vllm.placement import Placement, find_placements


class Adapters:
    """Gives each adapted layer two matrices: its targets' A's stacked, and their B's beside them.

    It must be built before vLLM captures its graphs.
    """

    def __init__(self, layout: AdapterLayout, loader: Loader, like: Tensor) -> None:
        self._layout, rank = layout, layout.rank
        self._matrices: dict[Any, tuple[Tensor, Tensor]] = {}
        self._slots: dict[str, list[tuple[Placement, Tensor, Tensor]]] = defaultdict(list)
        self.uncalled: set[str] = set()
        """The layers with an adapter that vLLM has yet to run."""
        for layer, placements in find_placements(layout, loader, like.device).items():
            outputs, inputs = placements[0].shape
            a = like.new_zeros(len(placements) * rank, inputs)
            b = like.new_zeros(outputs, len(a))
            for placement, *own in zip(placements, a.split(rank), b.split(rank, 1), strict=True):
                self._slots[placement.target.layer].append((placement, own[0], own[1]))
            self._matrices[layer] = a, b
            self.uncalled.add(layer.prefix)
        for method in {layer.quant_method for layer in self._matrices}:
            method.apply = functools.partial(self._apply, method.apply)

    @property
    def placed(self) -> set[str]:
        """The targets of which this rank holds a part."""
        return set(self._slots)

    @torch.no_grad()
    def load(self, adapters: Weights) -> None:
        missing = set(self._layout.shapes)
        for name, factor in self._layout.with_scale_in_b(adapters):
            missing.discard(name)
            for placement, a, b in self._slots.get(name.rpartition(".lora_")[0], ()):
                if name.endswith(A):
                    a.copy_(factor.to(a.device)[:, placement.source_columns])
                else:
                    b[placement.rows] = factor.to(b)[placement.source_rows]
        if missing:
            raise PacelineError(f"vLLM got no weights for {min(missing)}")

    def _apply(self, apply: Any, layer: Any, x: Tensor, *rest: Any, **options: Any) -> Tensor:
        """Adds the adapter before a row-parallel layer sums its ranks' outputs."""
        out = apply(layer, x, *rest, **options)
        if layer not in self._matrices:
            return out
        self.uncalled.discard(layer.prefix)
        a, b = self._matrices[layer]
        rows = out.reshape(-1, len(b)).addmm_(F.linear(x, a).reshape(-1, len(a)), b.T)
        return rows.view(out.shape)
