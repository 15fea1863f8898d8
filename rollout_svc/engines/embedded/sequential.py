"""Decodes one sequence at a time with the model's own cache: slow, but right for any model."""

import copy
from collections import deque
from typing import Any

import torch
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models import hf
from paceline.models.weights import Weights
from paceline.torch_utils.offload import Offloader
from rollout_svc.engines.base import EngineConfig, Request, Sample, StepOutput
from rollout_svc.engines.sampling import sample_tokens


class SequentialEngine:
    """The embedded engine for families whose sequences cannot share a flat batch."""

    def __init__(self, config: EngineConfig) -> None:
        if config.settings.kv_cache_gib or config.settings.max_batch_tokens:
            raise PacelineError(
                "rollout.kv_cache_gib and rollout.max_batch_tokens cannot apply: the embedded "
                f"engine has no paged cache for {config.spec.config.model_type}"
            )
        self.max_running = config.settings.max_running or 64
        self.model = hf.empty_model(config.spec, config.device)
        self._offloader = Offloader(self.model.parameters)
        self._waiting: deque[Request] = deque()
        self._caches: dict[Sample, Any] = {}

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, request: Request) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
        for sample in request.samples:
            self._caches.pop(sample, None)

    @torch.no_grad()
    def step(self) -> StepOutput:
        room = self.max_running - len(self._caches)
        if self._waiting and (not self._caches or len(self._waiting[0].samples) <= room):
            request = self._waiting.popleft()
            logits, cache = self._forward(request.prompt, None)
            self._caches |= {sample: copy.deepcopy(cache) for sample in request.samples}
            samples, rows = request.samples, [logits] * len(request.samples)
        elif samples := list(self._caches):
            rows = list(map(self._decode, samples))
        else:
            return StepOutput()
        _, output = sample_tokens(torch.stack(rows), samples)
        for sample in output.finish_reasons:
            del self._caches[sample]
        return output

    def drain(self) -> list[StepOutput]:
        return []

    def update_weights(self, weights: Weights) -> None:
        hf.assign_weights(self.model, weights)

    def sleep(self) -> None:
        self._offloader.offload()

    def wake(self) -> None:
        self._offloader.restore()

    def _decode(self, sample: Sample) -> Tensor:
        cache = self._caches[sample]
        tokens = sample.request.prompt + sample.tokens if cache is None else sample.tokens[-1:]
        logits, self._caches[sample] = self._forward(tokens, cache)
        return logits

    def _forward(self, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        past = {} if cache is None else {"past_key_values": cache}
        out = self.model(torch.tensor([tokens], device=self.model.device), use_cache=True, **past)
        return out.logits[0, -1], out.get("past_key_values")
