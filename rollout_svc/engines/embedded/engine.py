"""The embedded engine's scheduler."""

from collections import deque

import numpy as np
import torch

from paceline.models import hf
from paceline.models.moe import Routers
from paceline.models.weights import Weights
from paceline.torch_utils.offload import Offloader
from rollout_svc.engines.base import EngineConfig, Request, Sample, StepOutput
from rollout_svc.engines.embedded.decoders import PlainDecoder, PooledDecoder
from rollout_svc.engines.sampling import sample_tokens

_PREFILL_TOKENS = 2048


class TransformersEngine:
    """Decodes any Transformers causal LM with continuous batching."""

    def __init__(self, config: EngineConfig) -> None:
        self.max_running, self._config = config.settings.max_running or 64, config
        self.model = hf.empty_model(config.spec, config.device)
        self._routers, self._offloader = Routers(self.model), Offloader(self.model.parameters)
        self._decoder = self._new_decoder()
        self._waiting: deque[Request] = deque()
        self._running: dict[Sample, None] = {}

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
        for sample in request.samples:
            if sample in self._running:
                self._retire(sample)

    @torch.no_grad()
    def step(self) -> StepOutput:
        if admitted := self._admit():
            samples = [sample for request in admitted for sample in request.samples]
            self._running |= dict.fromkeys(samples)
            rows = [row for row, request in enumerate(admitted) for _ in request.samples]
            logits = self._decoder.prefill(admitted)[rows]
            lengths = [len(request.prompt) for request in admitted]
        elif samples := list(self._running):
            logits = self._decoder.decode(samples)
            rows, lengths = list(range(len(samples))), [1] * len(samples)
        else:
            return StepOutput()
        _, output = sample_tokens(logits, samples)
        if self._config.reports_experts:
            experts = np.split(self._routers.chosen().cpu().numpy(), np.cumsum(lengths)[:-1])
            output.experts = {s: experts[i].tobytes() for s, i in zip(samples, rows, strict=True)}
        for sample in output.finish_reasons:
            self._retire(sample)
        return output

    def drain(self) -> list[StepOutput]:
        return []

    def update_weights(self, weights: Weights) -> None:
        hf.assign_weights(self.model, weights)

    def sleep(self) -> None:
        self._decoder = self._new_decoder()
        self._offloader.offload()

    def wake(self) -> None:
        self._offloader.restore()

    def _new_decoder(self) -> PooledDecoder | PlainDecoder:
        if hf.is_packable(self._config.spec):
            return PooledDecoder(self.model, self._config.spec.vision)
        return PlainDecoder(self.model)

    def _admit(self) -> list[Request]:
        """Admits whole groups, so each prompt is prefilled once. An idle engine takes any."""
        admitted: list[Request] = []
        running, tokens = len(self._running), 0
        while self._waiting and tokens < _PREFILL_TOKENS:
            if running and running + len(self._waiting[0].samples) > self.max_running:
                break
            admitted.append(self._waiting.popleft())
            running += len(admitted[-1].samples)
            tokens += len(admitted[-1].prompt)
        return admitted

    def _retire(self, sample: Sample) -> None:
        del self._running[sample]
        self._decoder.release(sample)
