"""What Megatron's two engines share: the model, its refit, and the draw."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.inference.utils import InferenceMode
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.megatron.build import build_model, pieces_of
from paceline.models.weights import Weights
from paceline.torch_utils.devices import synchronize
from paceline.torch_utils.offload import Offloader
from rollout_svc.engines import sampling
from rollout_svc.engines.base import EngineConfig, Sample


class MegatronEngine:
    def __init__(self, setup: EngineConfig, **options: Any) -> None:
        self._setup = setup
        model = build_model(setup.spec, setup.device, setup.settings, **options)
        self.model = model.eval().requires_grad_(False)
        self._offloader = Offloader(model.parameters)
        self._homes = defaultdict(list)
        for name, pieces in pieces_of(model, setup.spec).items():
            for piece in pieces:
                self._homes[piece.tensor].append((model.get_parameter(name), piece))

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        missed = set(self._homes)
        for name, tensor in weights:
            missed.discard(name)
            for parameter, piece in self._homes.get(name, ()):
                piece.load(parameter, tensor)
        synchronize(self._setup.device)
        if missed:
            raise PacelineError(f"Megatron got no weights for {min(missed)}")

    def sleep(self) -> None:
        self._offloader.offload()

    def wake(self) -> None:
        self._offloader.restore()

    def _draw(self, logits: Tensor, samples: Sequence[Sample]) -> tuple[Tensor, list[Sample]]:
        """Gives each sample a token. Returns the tokens, and the samples that finished."""
        tokens, logprobs = sampling.draw(logits[:, : self._setup.spec.vocab_size], samples)
        if self._setup.settings.ranks > 1:  # One bit of difference would put them out of step.
            dist.broadcast(tokens, 0)
        return tokens, sampling.append(samples, tokens, logprobs)


@contextlib.contextmanager
def inferring() -> Iterator[None]:
    """Megatron's switch is one for the process, and a model cannot train while it is on."""
    InferenceMode.set_active()
    try:
        yield
    finally:
        InferenceMode.unset_active()
