"""Finds where vLLM keeps each row and column of some weights, by watching it load their numbers."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.models.lora.layout import AdapterLayout, Target
from paceline.models.weights import Weights
from rollout_svc.engines.vllm.loader import Loader


@dataclass(frozen=True)
class Placement:
    """Says that `rows` of a rank's matrix, of this `shape`, hold some of a target's weight."""

    target: Target
    shape: tuple[int, int]
    rows: Tensor
    source_rows: Tensor
    source_columns: Tensor


def find_placements(
    layout: AdapterLayout, loader: Loader, device: torch.device
) -> dict[Any, list[Placement]]:
    """Returns the parts of the targets that each of this rank's linear layers holds."""
    targets = layout.targets
    starts = np.cumsum([1, *(target.outputs for target in targets)]).tolist()  # 0 marks no row.

    def numbered(by_rows: bool) -> Weights:
        for target, start in zip(targets, starts, strict=False):
            count = target.outputs if by_rows else target.inputs
            numbers = torch.arange(count, dtype=torch.int32, device=device)
            numbers = (numbers + start)[:, None] if by_rows else numbers[None]
            matrix = numbers.expand(target.outputs, target.inputs)
            yield target.weight, matrix.T if target.is_transposed else matrix

    passes = []
    for by_rows in True, False:
        with _watching(loader.model, device) as loads:
            loader.model.load_weights(loader.as_in_files(numbered(by_rows)))
        passes.append(loads)
    found = defaultdict(list)
    for (layer, numbers, _), (_, _, columns) in zip(*passes, strict=True):
        if len(rows := numbers.nonzero()[:, 0]):
            index = int(np.searchsorted(starts, int(numbers.max()), "right")) - 1
            shape, source_rows = (len(numbers), len(columns)), numbers[rows] - starts[index]
            found[layer].append(Placement(targets[index], shape, rows, source_rows, columns))
    return found


@contextlib.contextmanager
def _watching(model: Any, device: torch.device) -> Iterator[list[tuple[Any, Tensor, Tensor]]]:
    """Diverts each load of a linear layer's weight, and lists its rows' and columns' maxima."""
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.parameter import ModelWeightParameter

    loads = []

    def stand_in(layer: Any) -> Any:
        # Quantising may have replaced the weight, by one without the layer's loader.
        load = inspect.unwrap(getattr(layer.weight, "weight_loader", layer.weight_loader))
        inputs = getattr(layer, "input_size_per_partition", layer.input_size)
        shape = sum(layer.output_partition_sizes), inputs

        def watch(weight: Any, *arguments: Any, **options: Any) -> Any:
            weight.data = torch.zeros(shape, dtype=torch.int32, device=device)
            result = load(weight, *arguments, **options)
            loads.append((layer, weight.data.amax(1), weight.data.amax(0)))
            weight.data = weight.data.new_empty(0, 0)
            return result

        empty = torch.empty(0, 0, dtype=torch.int32, device=device)
        weight = ModelWeightParameter(data=empty, input_dim=1, output_dim=0, weight_loader=watch)
        weight.tp_rank, weight.tp_size = layer.tp_rank, layer.tp_size
        return weight

    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, LinearBase):
                stack.callback(setattr, layer, "weight", layer.weight)
                layer.weight = stand_in(layer)
        yield loads
