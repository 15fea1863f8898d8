"""Qwen3-MoE: its router, and the two ways in which its experts are stored."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_FUSED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def route(scores: Tensor, config: Any, replayed: Tensor | None) -> tuple[Tensor, Tensor]:
    """From [tokens, experts] to the weights and ids of each token's experts.

    Replay fixes which experts are used. Their weights are still this router's, so it learns.
    """
    shares = scores.float().softmax(-1)
    ids = shares.topk(config.num_experts_per_tok).indices if replayed is None else replayed.long()
    weights = shares.gather(1, ids)
    return weights / weights.sum(1, keepdim=True) if config.norm_topk_prob else weights, ids


class Routers:
    """Takes over a Transformers model's routers, which would score in the model's dtype."""

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32) -> None:
        self._config, self._dtype = model.config, dtype
        self.replay: Tensor | None = None
        """[tokens, layers x experts a token], for the passes that follow."""
        self._chosen: dict[int, Tensor] = {}
        for index, layer in enumerate(model.model.layers if has_routers(model.config) else ()):
            layer.mlp.gate.forward = functools.partial(self._forward, layer.mlp.gate, index)

    def chosen(self) -> Tensor:
        """uint8 [tokens, layers, experts a token], in the last pass."""
        return torch.stack(list(self._chosen.values()), 1).to(torch.uint8)

    def _forward(self, router: Any, layer: int, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = F.linear(hidden.to(self._dtype), router.weight.to(self._dtype))
        weights, ids = route(scores, self._config, of_layer(self.replay, self._config, layer))
        self._chosen[layer] = ids
        return scores, weights.to(hidden.dtype), ids


def of_layer(replay: Tensor | None, config: Any, layer: int) -> Tensor | None:
    return None if replay is None else replay.split(config.num_experts_per_tok, 1)[layer]


def has_routers(config: Any) -> bool:
    """Whether it is a Qwen3-MoE with experts in every layer, as all published ones are."""
    is_moe = config.model_type == "qwen3_moe"
    return is_moe and not config.mlp_only_layers and config.decoder_sparse_step == 1


def unfused_names(name: str, expert: int) -> list[str]:
    """Files hold a tensor for each expert, where a loaded model has one for all."""
    experts, _, kind = name.rpartition(".")
    return [f"{experts}.{expert}.{part}.weight" for part in _FUSED[kind]]


def unfused(config: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The weights as Qwen's own files name them."""
    for name, tensor in weights:
        if config.model_type in ("qwen2_moe", "qwen3_moe") and ".mlp.experts." in name:
            for expert, fused in enumerate(tensor):
                names = unfused_names(name, expert)
                yield from zip(names, fused.chunk(len(names)), strict=True)
        else:
            yield name, tensor
