"""Copies Transformers' tensors into one rank's Megatron parameters, and gathers them back."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.hf import weight_shapes
from paceline.models.megatron.weight_map import Piece, Split, pieces
from paceline.models.spec import ModelSpec
from paceline.models.weights import Read, Weights


class WeightLoader:
    """Converts one tensor at a time, for Megatron's learner and its engines alike."""

    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self._model, self._spec = model, spec
        self._parameters = dict(model.named_parameters())
        first, dims = model.decoder.layers[0], spec.dims
        split = Split(
            tp_rank=parallel_state.get_tensor_model_parallel_rank(),
            tp_size=model.config.tensor_model_parallel_size,
            first_layer=first.layer_number - 1,
            first_expert=first.mlp.local_expert_indices[0] if dims.experts else 0,
        )
        self._pieces = {name: pieces(name, spec.family, dims, split) for name in self._parameters}
        self._by_hf_name: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
        for name in self._parameters:
            for piece in self._pieces[name]:
                self._by_hf_name[piece.tensor].append((name, piece))

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return weight_shapes(self._spec)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Takes this rank's share of each tensor of a refit. Raises if one never came."""
        missed = set(self._by_hf_name)
        for hf_name, tensor in weights:
            missed.discard(hf_name)
            for name, piece in self._by_hf_name.get(hf_name, ()):
                piece.load(self._parameters[name], tensor)
        if missed:
            raise PacelineError(f"Megatron got no weights for {min(missed)}")

    def read(self, name: str, into: Tensor, read: Read, prefix: str = "") -> None:
        """Fills a tensor that is laid out as the parameter `name`, reading only what it needs."""

        def checked(hf_name: str) -> Tensor:
            tensor = read(prefix + hf_name)
            if tensor.shape != self._shapes.get(hf_name, tensor.shape):
                raise PacelineError(f"{hf_name} does not have the shape that the config gives it")
            return tensor

        for piece in self._pieces[name]:
            piece.read(into, checked)

    def gather(
        self, local: Callable[[str], Tensor], dtype: torch.dtype, *, is_dp_sharded: bool = False
    ) -> Weights:
        """Yields Transformers' tensors. It is a collective, unless this rank has all the numbers.

        `local` gives a tensor that is laid out as the named parameter. If `is_dp_sharded`, that is
        zero wherever another data-parallel rank has the numbers.
        """
        complete_ranks = 1 if is_dp_sharded else parallel_state.get_data_parallel_world_size()
        needs_others = dist.get_world_size() > complete_ranks
        needs_others |= self._model.config.expert_model_parallel_size > 1
        device = next(self._model.parameters()).device
        for hf_name, shape in self._shapes.items():
            held = [one for one in self._by_hf_name.get(hf_name, ()) if not self._is_copy(*one)]
            if not needs_others and len(held) == 1:
                name, piece = held[0]
                yield hf_name, piece.view(local(name)).reshape(shape)
                continue
            whole = torch.zeros(shape, dtype=dtype, device=device)
            for name, piece in held:
                if is_dp_sharded or not needs_others or _dp_rank(name) == 0:
                    piece.store(local(name), whole)
            if needs_others:  # Each byte comes from one rank, so this sum is exact, even for -0.
                dist.all_reduce(whole.view(torch.uint8))
            yield hf_name, whole

    def _is_copy(self, name: str, piece: Piece) -> bool:
        """Returns whether another pipeline- or tensor-parallel rank's equal copy counts instead."""
        if name == "output_layer.weight" and self._spec.config.tie_word_embeddings:
            return True
        return not piece.where and parallel_state.get_tensor_model_parallel_rank() > 0


def _dp_rank(name: str) -> int:
    if ".experts." in name:
        return parallel_state.get_expert_data_parallel_rank()
    return parallel_state.get_data_parallel_rank()
