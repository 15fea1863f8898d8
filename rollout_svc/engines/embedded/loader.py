"""Builds the embedded engine's model, and loads each refit into it."""

import logging
from typing import Any

import torch
from torch import Tensor

from paceline.models import hf
from paceline.models.initial_blocks import unloaded_model
from paceline.models.lora.layers import add_adapters
from paceline.models.lora.layout import are_adapters
from paceline.models.weights import SharedWeights, Weights
from paceline.torch_utils.devices import synchronize
from refit.resident import allocate_in_one_buffer
from rollout_svc.engines.base import EngineConfig

log = logging.getLogger(__name__)


class Loader:
    """Holds a model whose weights are not set until the first `load`."""

    model: Any

    def __init__(self, config: EngineConfig) -> None:
        self._layout, self._device, self._is_shared = config.adapters, config.device, False
        if self._layout:
            self.model = unloaded_model(config.spec, config.device)
            self._own = allocate_in_one_buffer(self.model, config.device)
        else:
            self.model = hf.empty_model(config.spec, config.device)
        self._tensors = dict(hf.named_weights(self.model))
        self._factors = add_adapters(self.model, self._layout) if self._layout else {}
        self.model.requires_grad_(False)

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Copies in place, unless the weights are shared or a tensor comes in another precision."""
        if isinstance(weights, SharedWeights):
            self._share(weights)
            return
        is_adapters, weights = are_adapters(weights)
        if is_adapters and self._layout:
            for name, tensor in self._layout.with_scale_in_b(weights):
                self._factors[name].copy_(tensor)
        else:
            self._stop_sharing()
            hf.assign_weights(self.model, weights)
        synchronize(self._device)  # The caller may reuse its tensors on another stream.

    def addresses(self) -> list[int]:
        """Returns where the model's own tensors lie. Adapters never move."""
        return [tensor.data_ptr() for tensor in self._tensors.values()]

    def _share(self, weights: list[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            self._tensors[name].data = tensor
        self._is_shared = True
        self._own.untyped_storage().resize_(0)  # Merged projections and graphs still refer to it.
        torch.cuda.empty_cache()  # The learner needs this memory.
        log.info("The engine computes with the trainer's own copy of the frozen weights")

    def _stop_sharing(self) -> None:
        """Takes memory of its own again, as other replicas may still read an earlier trainer's."""
        for tensor in self._tensors.values() if self._is_shared else ():
            tensor.data = torch.empty_like(tensor)
        self._is_shared = False
