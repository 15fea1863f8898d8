"""Locates one rank's Megatron parameters in Transformers' tensors, by their family's table."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.dims import ModelDims
from paceline.models.families.base import ModelFamily
from paceline.models.moe import unfused_names
from paceline.models.weights import Read

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")
# An expert's index is in its module's name, or at the end under TransformerEngine.
_EXPERT = re.compile(r"local_experts\.(\d+)\.|(?<=\.weight)(\d+)$")


@dataclass(frozen=True)
class Piece:
    """A part of a parameter: `view(parameter)` holds the numbers of `tensor[where]`, in order."""

    tensor: str
    """The tensor's name in Transformers."""
    where: tuple[int | slice, ...] = ()
    view: Callable[[Tensor], Tensor] = lambda parameter: parameter

    def load(self, parameter: Tensor, tensor: Tensor) -> None:
        own = self.view(parameter)
        own.copy_(tensor[self.where].reshape(own.shape))

    def store(self, parameter: Tensor, tensor: Tensor) -> None:
        tensor[self.where] = self.view(parameter).reshape(tensor[self.where].shape)

    def read(self, parameter: Tensor, read: Read) -> None:
        try:
            tensor = read(self.tensor)
        except PacelineError:  # The files may hold a tensor for each expert.
            if not (self.where and isinstance(expert := self.where[0], int)):
                raise
            parameter.copy_(torch.cat([read(name) for name in unfused_names(self.tensor, expert)]))
        else:
            self.load(parameter, tensor)


@dataclass(frozen=True)
class Split:
    """Says which part of the model one rank holds."""

    tp_rank: int = 0
    tp_size: int = 1
    first_layer: int = 0
    first_expert: int = 0

    def of(self, count: int) -> slice:
        each = count // self.tp_size
        return slice(self.tp_rank * each, (self.tp_rank + 1) * each)


def padded_vocabulary(size: int, tp_size: int) -> int:
    unit = 128 * tp_size if tp_size > 1 else 1
    return -(-size // unit) * unit


def pieces(name: str, family: ModelFamily, dims: ModelDims, split: Split) -> list[Piece]:
    """Returns the pieces of the parameter `name`. Rows that pad the vocabulary belong to none."""
    layer, expert = _LAYER.match(name), _EXPERT.search(name)
    key = _EXPERT.sub("", _LAYER.sub("", name))
    if key == "output_layer.weight" and dims.is_tied:
        key = "embedding.word_embeddings.weight"
    if key not in family.megatron_weights:
        raise PacelineError(f"{type(family).__name__} maps no weight to Megatron's {name}")
    sharding, hf_name = family.megatron_weights[key]
    if layer:
        hf_name = f"model.layers.{split.first_layer + int(layer[1])}.{hf_name}"
    match sharding:
        case "replicated":
            return [Piece(hf_name)]
        case "vocabulary":
            rows = split.of(padded_vocabulary(dims.vocabulary, split.tp_size))
            real = len(range(dims.vocabulary)[rows])
            return [Piece(hf_name, (rows,), lambda parameter: parameter[:real])]
        case "attention_out":
            return [Piece(hf_name, (slice(None), split.of(dims.heads * dims.head_size)))]
        case "down":
            return [Piece(hf_name, (slice(None), split.of(dims.ffn)))]
        case "expert":
            assert expert
            return [Piece(hf_name, (split.first_expert + int(expert[1] or expert[2]),))]
        case "gate_up":  # Each rank has its gate rows, and then its up rows.
            sizes, groups = dict.fromkeys(("gate", "up"), dims.ffn // split.tp_size), 1
        case "qkv":  # For each KV head: its query heads' rows, then its key's, then its value's.
            queries = dims.head_size * (dims.heads // dims.kv_heads)
            sizes = {"q": queries, "k": dims.head_size, "v": dims.head_size}
            groups = dims.kv_heads // split.tp_size
    widths = list(sizes.values())

    def fused(index: int, part: str) -> Piece:
        return Piece(
            hf_name.format(part),
            (split.of(sizes[part] * groups * split.tp_size),),
            lambda parameter: parameter.unflatten(0, (groups, -1)).split(widths, 1)[index],
        )

    return [fused(index, part) for index, part in enumerate(sizes)]
