"""The base class of Megatron's two engines."""

from collections import deque
from typing import Any

from torch import Tensor

from paceline.models.megatron.build import build_model
from paceline.models.megatron.loader import WeightLoader
from paceline.models.weights import Weights
from paceline.torch_utils.devices import synchronize
from paceline.torch_utils.offload import Offloader
from rollout_svc.engines.base import EngineConfig, Request, Sample, StepOutput
from rollout_svc.engines.sampling import sample_tokens


class MegatronEngine:
    """Holds a Megatron model and its queue, updates its weights, and samples from its logits.

    `InferenceMode` is on only during calls, as no model in the process can train under it.
    """

    def __init__(self, config: EngineConfig, **options: Any) -> None:
        self._config = config
        model = build_model(config.spec, config.device, config.settings.parallel, **options)
        self.model = model.eval().requires_grad_(False)
        self._offloader = Offloader(model.parameters)
        self._loader = WeightLoader(model, config.spec)
        self._waiting: deque[Sample] = deque()

    def add(self, request: Request) -> None:
        self._waiting += request.samples

    def cancel(self, request: Request) -> None:
        self._waiting = deque(s for s in self._waiting if s.request is not request)

    def update_weights(self, weights: Weights) -> None:
        self._loader.load(weights)
        synchronize(self._config.device)

    def sleep(self) -> None:
        self._offloader.offload()

    def wake(self) -> None:
        self._offloader.restore()

    def _sample(self, logits: Tensor, samples: list[Sample]) -> tuple[Tensor, StepOutput]:
        # All take rank 0's tokens, as one bit of difference would put the ranks out of step.
        broadcast = self._config.settings.ranks > 1
        return sample_tokens(logits[:, : self._config.spec.vocab_size], samples, broadcast)
