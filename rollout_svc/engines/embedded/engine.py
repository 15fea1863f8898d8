"""The embedded engine: continuous batching over any Transformers causal LM."""

from collections import deque

import numpy as np
import torch

from paceline.models import hf
from paceline.models.moe import Routers
from paceline.models.weights import Weights
from paceline.torch_utils.offload import Offloader
from rollout_svc.engines import sampling
from rollout_svc.engines.base import EngineConfig, Request, Sample
from rollout_svc.engines.embedded.decoders import Decoder, PlainDecoder, PooledDecoder

_PREFILL_TOKENS = 2048


class TransformersEngine:
    def __init__(self, setup: EngineConfig) -> None:
        self.max_running, self._setup = setup.settings.max_running or 64, setup
        self.model = hf.empty_model(setup.spec, setup.device)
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
    def step(self) -> list[Sample]:
        if admitted := self._admit():
            samples = [sample for request in admitted for sample in request.samples]
            self._running |= dict.fromkeys(samples)
            rows = [row for row, request in enumerate(admitted) for _ in request.samples]
            logits = self._decoder.prefill(admitted)[rows]
            self._note_experts([(len(r.prompt), r.samples) for r in admitted])
        elif samples := list(self._running):
            logits = self._decoder.decode(samples)
            self._note_experts([(1, [sample]) for sample in samples])
        else:
            return []
        finished = sampling.append(samples, *sampling.draw(logits, samples))
        for sample in finished:
            self._retire(sample)
        return finished

    def drain(self) -> list[Sample]:
        return []

    def load(self, weights: Weights) -> None:
        hf.assign_weights(self.model, weights)

    def sleep(self) -> None:
        self._decoder = self._new_decoder()
        self._offloader.offload()

    def wake(self) -> None:
        self._offloader.restore()

    def _new_decoder(self) -> Decoder:
        if hf.is_packable(self._setup.spec):
            return PooledDecoder(self.model, self._setup.spec.vision)
        return PlainDecoder(self.model)

    def _note_experts(self, runs: list[tuple[int, list[Sample]]]) -> None:
        """Each run of the last pass's tokens was read for some samples."""
        if self._setup.reports_experts:
            ends = np.cumsum([count for count, _ in runs])
            for table, (_, samples) in zip(
                np.split(self._routers.chosen().cpu().numpy(), ends[:-1]), runs, strict=True
            ):
                for sample in samples:
                    sample.experts += table.tobytes()

    def _admit(self) -> list[Request]:
        """Whole groups, so that each prompt is computed once. An idle engine takes any group."""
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
