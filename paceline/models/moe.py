"""Routes tokens to experts, with replay, and converts between the two ways to store experts."""

import re
from typing import Any

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models import hf
from paceline.models.dims import BYTE_VALUES, ModelDims
from paceline.models.families.registry import family_of
from paceline.models.probe import probe
from paceline.models.routing import Routing, can_take_over, router_of
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights

_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def replayed_ids(replay: Tensor, layer: int, top_k: int, experts: int) -> Tensor:
    """Returns one layer's [tokens, top_k] ids, from each token's bytes as an engine gave them."""
    ids = replay.view(torch.int16) if experts > BYTE_VALUES else replay
    return ids[:, layer * top_k : (layer + 1) * top_k].long()


def route(scores: Tensor, config: Any, replay: Tensor | None, layer: int) -> tuple[Tensor, Tensor]:
    """Returns the weights and ids of each token's experts, from [tokens, experts] scores.

    Replay fixes which experts are used. Their weights are still this router's, so it learns.
    """
    probs, top_k = scores.float().softmax(-1), config.num_experts_per_tok
    if replay is None:
        ids = probs.topk(top_k).indices
    else:
        ids = replayed_ids(replay, layer, top_k, scores.shape[1])
    weights = probs.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if config.norm_topk_prob else weights, ids


class Routers:
    """Takes over a Transformers model's routers, which would score in the model's dtype.

    Routers that `can_take_over` rejects run as they were written, and refuse replay.
    """

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        self._config, self._replay = model.config, None
        self._dims = dims = ModelDims.of(model.config.to_dict())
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
        if replay is not None:
            self.check_replay()
        self._replay, sizes = replay, (self._dims.num_experts_per_tok, self._dims.experts)
        for layer, routing in self._layers.items():
            routing.forced = None if replay is None else replayed_ids(replay, layer, *sizes)

    def chosen(self) -> Tensor:
        """Returns the bytes of the last pass's experts, as [tokens, layers, bytes of their ids].

        A layer without experts lists the first ones. An id takes `ModelDims.expert_id_bytes`.
        """
        self.check_replay()
        found = {layer: routing.chosen for layer, routing in self._layers.items()}
        some = next(iter(found.values()))
        first = torch.arange(some.shape[1], device=some.device).expand_as(some)
        ids = torch.stack([found.get(layer, first) for layer in range(self._dims.layers)], 1)
        is_wide = self._dims.expert_id_bytes > 1
        return ids.to(torch.int16 if is_wide else torch.uint8).view(torch.uint8)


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


def unfused_names(name: str, expert: int) -> list[str]:
    """Returns the names in the files of one expert's parts of the fused tensor `name`."""
    experts, _, kind = name.rpartition(".")
    return [f"{experts}.{expert}.{part}.weight" for part in _FUSED[kind]]


def unfused(config: Any, weights: Weights) -> Weights:
    """Yields the weights with a tensor for each expert, if the family's files hold them so."""
    fuses_experts = family_of(config.model_type).fuses_experts
    for name, tensor in weights:
        if fuses_experts and ".mlp.experts." in name:
            for expert, fused in enumerate(tensor):
                names = unfused_names(name, expert)
                yield from zip(names, fused.chunk(len(names)), strict=True)
        else:
            yield name, tensor
