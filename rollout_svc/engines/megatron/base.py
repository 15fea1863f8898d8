"""The base class of Megatron's two engines."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from paceline.models.lora.layout import are_adapters
from paceline.models.megatron.build import build_model
from paceline.models.megatron.layers import PackedParams
from paceline.models.megatron.loader import AdapterLoader, WeightLoader
from paceline.models.megatron.stage import Stage
from paceline.models.packed.cache import CacheLayout, cache_latents
from paceline.models.weights import Weights
from paceline.torch_utils.devices import synchronize
from paceline.torch_utils.offload import Offloader
from rollout_svc.engines.base import EngineConfig, Request, Sample
from rollout_svc.engines.megatron.images import StepImages
from rollout_svc.engines.sampling import Draw


class MegatronEngine:
    """Holds a Megatron model and its queue, updates its weights, and samples from its logits.

    `InferenceMode` is on only during calls, as no model in the process can train under it.
    """

    def __init__(self, config: EngineConfig, batch: Callable[..., Any], **options: Any) -> None:
        self._config = config
        model = build_model(config.spec, config.device, config.settings.parallel, **options)
        self.model = model.eval().requires_grad_(False)
        self._batch_class, self._states = batch, list[Tensor]()
        self._images: StepImages | None = None
        self._layout: CacheLayout | None = None
        if isinstance(model.decoder, Stage):
            cache_latents(model)
            self._layout, model.decoder.prepare = CacheLayout(model.decoder.model), self._prepare
        self._offloader = Offloader(lambda: itertools.chain(model.parameters(), self._states))
        self._loader = WeightLoader(model, config.spec)
        if config.adapters:
            self._adapters = AdapterLoader(model, config.spec, config.adapters)
            model.requires_grad_(False)
        self._waiting: deque[Sample] = deque()

    def add(self, request: Request) -> None:
        self._waiting += request.samples

    def cancel(self, samples: list[Sample]) -> None:
        dropped = set(samples)
        self._waiting = deque(sample for sample in self._waiting if sample not in dropped)

    def update_weights(self, weights: Weights) -> None:
        if self._images:
            self._images.forget()
        is_adapters, weights = are_adapters(weights)
        if is_adapters and (layout := self._config.adapters):
            self._adapters.load(layout.with_scale_in_b(weights))
        else:
            self._loader.load(weights)
        synchronize(self._config.device)

    def sleep(self) -> None:
        if self._config.settings.time_shared:  # No sequence keeps its cache, and zeros move free.
            for state in self._states:
                state.zero_()
        self._offloader.offload()

    def wake(self) -> None:
        self._offloader.restore()

    def _allocate(self, slots: int, max_tokens: int) -> None:
        """Makes room for sequences' recurrent states and a step's images, if the model has any."""
        if vision := self._config.spec.vision:
            self._images = StepImages(vision, self.model, max_tokens)
        for state in self._layout.states if self._layout else ():
            self._states.append(state.new_zeros(slots, *state.shape, device=self._config.device))

    def _prepare(self, context: Any, hidden: Tensor) -> PackedParams:
        batch = self._batch_class(self._states, context, hidden)
        step = PackedParams(batch=batch, positions=batch.positions)
        if self._images:
            step.positions = step.positions + self._images.deltas[:, : len(step.positions)]
            step.images = self._images.features
        return step

    def _draw(self, logits: Tensor, samples: list[Sample]) -> Draw:
        # All take rank 0's tokens, as one bit of difference would put the ranks out of step.
        broadcast = self._config.settings.ranks > 1
        return Draw(logits[:, : self._config.spec.vocab_size], samples, broadcast)
