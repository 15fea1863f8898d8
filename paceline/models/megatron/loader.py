"""Between the ranks' parameters and Transformers' tensors, one tensor at a time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.hf import weight_shapes
from paceline.models.megatron.build import pieces_of
from paceline.models.megatron.weight_map import Piece
from paceline.models.saving import Read
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights


class WeightMap:
    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self._pieces, self._shapes = pieces_of(model, spec), weight_shapes(spec)
        self._device, config = next(model.parameters()).device, model.config
        self._is_split = dist.get_world_size() > parallel_state.get_data_parallel_world_size()
        self._is_split |= config.expert_model_parallel_size > 1
        self._held: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
        for name, pieces in self._pieces.items():
            for piece in pieces:
                # Of a tensor that several ranks of a lane hold alike, one rank's copy counts.
                is_copy = name == "output_layer.weight" and spec.config.tie_word_embeddings
                is_copy |= not piece.where and parallel_state.get_tensor_model_parallel_rank() > 0
                if not is_copy:
                    self._held[piece.tensor].append((name, piece))

    def read(self, name: str, into: Tensor, read: Read, prefix: str = "") -> None:
        """Fills a tensor that is laid out as the parameter `name`."""

        def checked(hf_name: str) -> Tensor:
            tensor = read(prefix + hf_name)
            if tensor.shape != self._shapes.get(hf_name, tensor.shape):
                raise PacelineError(f"{hf_name} does not have the shape that the config gives it")
            return tensor

        for piece in self._pieces[name]:
            piece.read(into, checked)

    def gather(
        self, own: Callable[[str], Tensor], dtype: torch.dtype, *, lanes_differ: bool = False
    ) -> Weights:
        """`own` gives a tensor that is laid out as a parameter. If `lanes_differ`, it is zero
        where another lane has the numbers. Collective, unless this rank has them all."""
        needs_others = self._is_split or (lanes_differ and dist.get_world_size() > 1)
        for hf_name, shape in self._shapes.items():
            held = self._held[hf_name]
            if not needs_others and len(held) == 1:
                name, piece = held[0]
                yield hf_name, piece.view(own(name)).reshape(shape)
                continue
            whole = torch.zeros(shape, dtype=dtype, device=self._device)
            for name, piece in held:
                if lanes_differ or not needs_others or _is_in_first_lane(name):
                    piece.store(own(name), whole)
            if needs_others:  # Each byte comes from one rank, so this sum is exact, even for -0.
                dist.all_reduce(whole.view(torch.uint8))
            yield hf_name, whole


def _is_in_first_lane(name: str) -> bool:
    if ".experts." in name:
        return parallel_state.get_expert_data_parallel_rank() == 0
    return parallel_state.get_data_parallel_rank() == 0
