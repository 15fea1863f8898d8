"""Locates one rank's Megatron parameters in Transformers' tensors, by table or by shape."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.blocks import Block
from paceline.models.dims import ModelDims
from paceline.models.families.base import ModelFamily

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")


@dataclass(frozen=True)
class Piece:
    """A part of a parameter: `view(parameter)` holds the numbers of `tensor[where]`, in order."""

    tensor: str
    """The tensor's name in Transformers."""
    where: tuple[slice, ...] = ()
    view: Callable[[Tensor], Tensor] = lambda parameter: parameter

    def load(self, parameter: Tensor, tensor: Tensor) -> None:
        own = self.view(parameter)
        own.copy_(tensor[self.where].reshape(own.shape))

    def store(self, parameter: Tensor, tensor: Tensor) -> None:
        tensor[self.where] = self.view(parameter).reshape(tensor[self.where].shape)

    def blocks(self, parameter: Tensor, shape: tuple[int, ...]) -> Iterator[Block]:
        """Yields views of the parameter as blocks of the tensor, which has this shape."""
        own = self.view(parameter)
        start = [axis.start or 0 for axis in self.where] + [0] * (len(shape) - len(self.where))
        for rows in own if own.ndim > len(shape) else [own]:  # A fused one has an axis of groups.
            yield Block(self.tensor, shape, tuple(start), rows)
            start[0] += len(rows)


@dataclass(frozen=True)
class Split:
    """Says which part of the model one rank holds."""

    tp_rank: int = 0
    tp_size: int = 1
    first_layer: int = 0

    def of(self, count: int) -> slice:
        each = count // self.tp_size
        return slice(self.tp_rank * each, (self.tp_rank + 1) * each)


def padded_vocabulary(size: int, tp_size: int) -> int:
    unit = 128 * tp_size if tp_size > 1 else 1
    return -(-size // unit) * unit


def stage_layers(layers: int, pp_size: int) -> list[range]:
    """Returns each pipeline stage's layers. The last, which has the head, never has the most."""
    starts = [-(-layers * stage // pp_size) for stage in range(pp_size + 1)]
    return [range(*bounds) for bounds in itertools.pairwise(starts)]


def vocabulary_piece(hf_name: str, size: int, split: Split) -> Piece:
    """Returns a rank's rows of the embedding or the head, without those that pad them."""
    rows = split.of(padded_vocabulary(size, split.tp_size))
    return Piece(hf_name, (rows,), lambda parameter: parameter[: len(range(size)[rows])])


def shard_pieces(
    hf_name: str, shape: Sequence[int], whole: Sequence[int], rank: int, sections: Sequence[int]
) -> list[Piece]:
    """Returns the pieces of a shard of the tensor `hf_name`, along the axis where it is smaller.

    If the tensor joins `sections` of these sizes along that axis, the shard has a part of each.
    """
    axis = next((axis for axis, size in enumerate(shape) if size != whole[axis]), None)
    if axis is None:
        return [Piece(hf_name)]
    ranks = whole[axis] // shape[axis]

    def piece(start: int, stop: int) -> Piece:
        each = (stop - start) // ranks
        where = *[slice(None)] * axis, slice(start + rank * each, start + (rank + 1) * each)
        return Piece(hf_name, where, lambda parameter: parameter.narrow(axis, start // ranks, each))

    bounds = itertools.accumulate(sections or [whole[axis]], initial=0)
    return [piece(start, stop) for start, stop in itertools.pairwise(bounds)]


def pieces(name: str, family: ModelFamily, dims: ModelDims, split: Split) -> list[Piece]:
    """Returns the pieces of a parameter of Megatron's own layers."""
    layer, key = _LAYER.match(name), _LAYER.sub("", name)
    if key not in family.megatron_weights:
        raise PacelineError(f"{type(family).__name__} maps no weight to Megatron's {name}")
    sharding, hf_name = family.megatron_weights[key]
    if layer:
        hf_name = f"model.layers.{split.first_layer + int(layer[1])}.{hf_name}"
    match sharding:
        case "replicated":
            return [Piece(hf_name)]
        case "attention_out":
            return [Piece(hf_name, (slice(None), split.of(dims.heads * dims.head_size)))]
        case "down":
            return [Piece(hf_name, (slice(None), split.of(dims.ffn)))]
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
