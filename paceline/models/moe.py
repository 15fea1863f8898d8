"""Routes tokens to experts, with replay, and converts between the two ways to store experts."""

import re
from typing import Any

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models import hf
from paceline.models.dims import ModelDims
from paceline.models.families.registry import family_of
from paceline.models.probe import probe
from paceline.models.routing import Routing, can_take_over, router_of
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights

_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Routers:
    """Takes over a Transformers model's routers, which would score in the model's dtype.

    Routers that `can_take_over` rejects run as they were written, and refuse replay.
    """

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        self._config, self._replay = model.config, None
        self._dims = dims = ModelDims.of(model.config.to_dict())
        self._id_dtype = torch.int16 if dims.expert_id_bytes > 1 else torch.uint8
        self._layers = {
            layer: Routing(block, dims.experts, dtype)
            for layer, block in _sparse_blocks(model, dims).items()
        }

    def check_replay(self) -> None:
        """Raises unless these routers can report and replay their choices."""
        if not self._layers:
            raise PacelineError(
                f"trainer.router_replay cannot force the experts of a {self._config.model_type} "
                "model, as its routers do not return a top-k of their scores: turn it off"
            )

    @property
    def replay(self) -> Tensor | None:
        """The experts to use in the passes that follow, as `chosen` gave them, a row a token."""
        return self._replay

    @replay.setter
    def replay(self, replay: Any) -> None:
        self._replay = replay
        ids: Any = None
        if replay is not None:
            self.check_replay()
            ids = replay.view(self._id_dtype).unflatten(1, (-1, self._dims.num_experts_per_tok))
        for layer, routing in self._layers.items():
            routing.forced = None if replay is None else ids[:, layer].long()

    def chosen(self) -> Tensor:
        """Returns the bytes of the last pass's experts, as [tokens, layers, bytes of their ids].

        A layer without experts lists the first ones. An id takes `ModelDims.expert_id_bytes`.
        """
        self.check_replay()
        found = {layer: routing.chosen for layer, routing in self._layers.items()}
        some = next(iter(found.values()))
        first = torch.arange(some.shape[1], device=some.device).expand_as(some)
        ids = torch.stack([found.get(layer, first) for layer in range(self._dims.layers)], 1)
        return ids.to(self._id_dtype).view(torch.uint8)


def check_replay(spec: ModelSpec) -> None:
    """Raises unless a model's routers can be replayed. It needs no weights."""
    Routers(hf.empty_model(spec, torch.device("meta"))).check_replay()
    if not probe(spec).is_packed:
        raise PacelineError(
            f"trainer.router_replay needs packed batches, which this {spec.config.model_type} "
            "model cannot take: turn it off"
        )


def _sparse_blocks(model: Any, dims: ModelDims) -> dict[int, Any]:
    """Returns each layer's block of experts, or none at all unless every one can be taken over."""
    blocks = {name: one for name, one in model.named_modules() if hasattr(one, "experts")}
    if not all(router_of(block) and re.search(r"\.\d+", name) for name, block in blocks.items()):
        return {}
    by_layer = {int(re.findall(r"\.(\d+)", name)[0]): block for name, block in blocks.items()}
    kinds = {type(router_of(block)): block for block in blocks.values()}
    is_usual = len(by_layer) == len(blocks) and all(layer < dims.layers for layer in by_layer)
    return by_layer if is_usual and all(can_take_over(one, dims) for one in kinds.values()) else {}


def unfused(config: Any, weights: Weights) -> Weights:
    """Yields the weights with a tensor for each expert, if the family's files hold them so."""
    fuses_experts = family_of(config.model_type).fuses_experts
    for name, tensor in weights:
        if fuses_experts and ".mlp.experts." in name:
            experts, _, kind = name.rpartition(".")
            for expert, fused in enumerate(tensor):
                names = [f"{experts}.{expert}.{part}.weight" for part in _FUSED[kind]]
                yield from zip(names, fused.chunk(len(names)), strict=True)
        else:
            yield name, tensor
