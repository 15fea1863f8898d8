"""Routes tokens to experts, with replay, and converts between the two ways to store experts."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.models import patches
from paceline.models.families.registry import family_of
from paceline.models.weights import Weights

_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def route(scores: Tensor, config: Any, replay: Tensor | None, layer: int) -> tuple[Tensor, Tensor]:
    """Returns the weights and ids of each token's experts, from [tokens, experts] scores.

    Replay fixes which experts are used. Their weights are still this router's, so it learns.
    """
    probs, top_k = scores.float().softmax(-1), config.num_experts_per_tok
    ids = probs.topk(top_k).indices if replay is None else replay.split(top_k, 1)[layer].long()
    weights = probs.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if config.norm_topk_prob else weights, ids


class Routers:
    """Takes over a Transformers model's routers, which would score in the model's dtype."""

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        self._config, self._dtype = model.config, dtype
        self.replay: Tensor | None = None
        """The experts to use in the passes that follow, as [tokens, layers x experts a token]."""
        self._chosen: dict[int, Tensor] = {}
        if family_of(model.config.model_type).supports_router_replay(model.config):
            for index, layer in enumerate(model.model.layers):
                patches.replace_router(layer.mlp.gate, functools.partial(self._forward, index))

    def chosen(self) -> Tensor:
        """Returns the experts of the last pass, as uint8 [tokens, layers, experts a token]."""
        return torch.stack(list(self._chosen.values()), 1).to(torch.uint8)

    @torch.compiler.disable  # Compiled code would be specialised for each layer's index.
    def _forward(self, layer: int, router: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = F.linear(hidden.to(self._dtype), router.weight.to(self._dtype))
        weights, ids = route(scores, self._config, self.replay, layer)
        self._chosen[layer] = ids
        return scores, weights.to(hidden.dtype), ids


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
