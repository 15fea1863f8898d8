"""Loads each version of the weights into vLLM's model."""

import contextlib
from typing import Any

import torch

from paceline.errors import PacelineError
from paceline.models.hf import weight_shapes
from paceline.models.moe import unfused
from paceline.models.naming import FileNaming
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights


class Loader:
    """Gives vLLM's own loaders the tensors under the names that a checkpoint has for them."""

    model: Any
    vllm_config: Any
    """These two are set once vLLM has built them."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.in_place = False
        """Whether to skip vLLM's reload, which lays weights out anew for kernels that want it."""
        self._naming = None if spec.family.keeps_file_names else FileNaming.usual(spec)
        self._names = set(weight_shapes(spec))

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        from rollout_svc.engines.vllm.compat import reloading

        reload = reloading(self.model, self.vllm_config)
        with contextlib.nullcontext() if self.in_place else reload:
            self.model.load_weights(self.as_in_files(self._whole(weights)))

    def as_in_files(self, weights: Weights) -> Weights:
        if self._naming:
            return self._naming.translate(weights)
        return unfused(self._spec.config, weights)

    def _whole(self, weights: Weights) -> Weights:
        """Passes the weights on. vLLM would not notice that one is missing."""
        missing = set(self._names)
        for name, tensor in weights:
            missing.discard(name)
            yield name, tensor
        if missing:
            raise PacelineError(f"vLLM got no weights for {min(missing)}")
