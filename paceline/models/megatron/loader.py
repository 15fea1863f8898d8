"""Copies Transformers' tensors into one rank's Megatron parameters, and gathers them back."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models import hf
from paceline.models.blocks import Block
from paceline.models.initial_blocks import InitialBlocks
from paceline.models.lora.layout import AdapterLayout
from paceline.models.megatron import weight_map
from paceline.models.megatron.adapters import add_sharded_adapters
from paceline.models.megatron.weight_map import Piece, Split
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights

_IN_STAGE = "decoder.model."
"""In a `Stage`, a tensor's name in Transformers follows this."""


class WeightLoader:
    """Converts one tensor at a time, for Megatron's learner and its engines alike."""

    def __init__(self, model: Any, spec: ModelSpec) -> None:
        self._model, self._spec = model, spec
        self._skeleton = hf.empty_model(spec, torch.device("meta"))
        self._wholes = dict(hf.named_weights(self._skeleton))
        # Megatron's linear layers each list an extra state, which is None.
        self._tensors = {n: t for n, t in hf.named_weights(model) if t is not None}
        self._parameters = set(dict(self._skeleton.named_parameters()))
        self._index()

    def _index(self) -> None:
        self._pieces = {name: self._locate(name) for name in self._tensors}
        self._by_hf_name: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
        for name, pieces in self._pieces.items():
            for piece in pieces:
                self._by_hf_name[piece.tensor].append((name, piece))

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Takes this rank's share of each tensor of a refit. Raises if one never came."""
        missed = set(self._by_hf_name)
        for hf_name, tensor in weights:
            missed.discard(hf_name)
            for name, piece in self._by_hf_name.get(hf_name, ()):
                piece.load(self._tensors[name], tensor)
        if missed:
            raise PacelineError(f"Megatron got no weights for {min(missed)}")

    @torch.no_grad()
    def load_initial(self) -> None:
        """Reads this rank's share of the model's files, whose names may be other ones."""
        initial = InitialBlocks(self._spec)
        for hf_name, held in self._by_hf_name.items():
            for name, piece in held:
                for block in piece.blocks(self._tensors[name], tuple(self._wholes[hf_name].shape)):
                    initial.fill(block)

    def blocks(self, name: str, flat: Tensor, span: slice, with_copies: bool) -> Iterator[Block]:
        """Yields views of `flat`, which is a span of the flattened parameter `name`."""
        layout = torch.empty(self._tensors[name].shape, device="meta")
        for piece in self._pieces[name]:
            if with_copies or not self._is_copy(name, piece):
                blocks = piece.blocks(layout, tuple(self._wholes[piece.tensor].shape))
                for part in (part for block in blocks for part in block.stored_in(span)):
                    like = part.values
                    offset = flat.storage_offset() + like.storage_offset() - span.start
                    yield part._replace(values=flat.as_strided(like.shape, like.stride(), offset))

    def weights(self) -> Weights:
        """Yields Transformers' tensors. It is a collective, unless this rank has all of them."""
        for hf_name in self._wholes:
            dtype = self._spec.dtype if hf_name in self._parameters else torch.float32
            yield hf_name, self._gather(hf_name, dtype)

    def _locate(self, name: str) -> list[Piece]:
        spec, model = self._spec, self._model
        tp_rank = parallel_state.get_tensor_model_parallel_rank()
        split = Split(tp_rank, model.config.tensor_model_parallel_size)
        if name.startswith(_IN_STAGE):
            return self._locate_by_shape(name, name.removeprefix(_IN_STAGE))
        if name.startswith("decoder."):
            split = Split(tp_rank, split.tp_size, model.decoder.layers[0].layer_number - 1)
            return weight_map.pieces(name, spec.family, spec.dims, split)
        ends = self._skeleton.get_input_embeddings(), self._skeleton.get_output_embeddings()
        weight = ends[name.startswith("output_layer.")].weight
        hf_name = next(hf_name for hf_name, one in self._wholes.items() if one is weight)
        return [weight_map.vocabulary_piece(hf_name, spec.vocab_size, split)]

    def _locate_by_shape(self, name: str, hf_name: str) -> list[Piece]:
        rank = parallel_state.get_tensor_model_parallel_rank()
        rank = parallel_state.get_expert_model_parallel_rank() if _is_expert(name) else rank
        joined = self._spec.family.joined_tensors(self._spec.config.get_text_config())
        sections = next((sizes for part, sizes in joined.items() if part in name), ())
        shape, whole = self._tensors[name].shape, self._wholes[hf_name].shape
        return weight_map.shard_pieces(hf_name, shape, whole, rank, sections)

    def _gather(self, hf_name: str, dtype: torch.dtype) -> Tensor:
        needs_others = dist.get_world_size() > parallel_state.get_data_parallel_world_size()
        needs_others |= self._model.config.expert_model_parallel_size > 1
        shape = self._wholes[hf_name].shape
        held = [one for one in self._by_hf_name.get(hf_name, ()) if not self._is_copy(*one)]
        if not needs_others and len(held) == 1:
            name, piece = held[0]
            return piece.view(self._tensors[name].detach()).reshape(shape)
        whole = torch.zeros(shape, dtype=dtype, device=next(self._model.parameters()).device)
        for name, piece in held:
            if not needs_others or _dp_rank(name) == 0:
                piece.store(self._tensors[name].detach(), whole)
        if needs_others:  # Each byte comes from one rank, so this sum is exact, even for -0.
            dist.all_reduce(whole.view(torch.uint8))
        return whole

    def _is_copy(self, name: str, piece: Piece) -> bool:
        """Returns whether another pipeline- or tensor-parallel rank's equal copy counts instead."""
        if name == "output_layer.weight" and self._model.share_embeddings_and_output_weights:
            return True
        is_shard = piece.where or _is_expert(name)
        return not is_shard and parallel_state.get_tensor_model_parallel_rank() > 0


class AdapterLoader(WeightLoader):
    """Adds adapters to a model, and does for them alone what a `WeightLoader` does."""

    def __init__(
        self, model: Any, spec: ModelSpec, layout: AdapterLayout, scale: float = 1
    ) -> None:
        self._model, self._spec = model, spec
        self._hf_names = add_sharded_adapters(model, spec, layout, scale=scale)
        self._wholes = {n: torch.empty(shape, device="meta") for n, shape in layout.shapes.items()}
        self._tensors = {name: model.get_parameter(name) for name in self._hf_names}
        self._parameters = set(self._wholes)
        self._index()

    def _locate(self, name: str) -> list[Piece]:
        return self._locate_by_shape(name, self._hf_names[name])


def _is_expert(name: str) -> bool:
    return ".experts." in name


def _dp_rank(name: str) -> int:
    if _is_expert(name):
        return parallel_state.get_expert_data_parallel_rank()
    return parallel_state.get_data_parallel_rank()
