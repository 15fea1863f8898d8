"""The embedded engine: continuous batching over any Transformers causal LM."""

import random
from collections import deque

import torch
from torch import Tensor

from paceline.config import schema
from paceline.models import hf
from paceline.models.spec import ModelSpec
from paceline.types import Ids
from refit.plan import Weights
from rollout_svc.engines import Request, Sample
from rollout_svc.engines.decoders import Decoder, PlainDecoder, PooledDecoder

_PREFILL_TOKENS = 2048


class TransformersEngine:
    def __init__(self, settings: schema.Rollout, spec: ModelSpec, device: torch.device) -> None:
        self.max_running = settings.max_running or 64
        self.model = hf.empty_model(spec, device)
        decoder = PooledDecoder if hf.is_packable(spec) else PlainDecoder
        self._decoder: Decoder = decoder(self.model)
        self._waiting: deque[Request] = deque()
        self._running: dict[Sample, random.Random] = {}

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
            self._running |= {sample: random.Random(sample.seed) for sample in samples}
            rows = [row for row, request in enumerate(admitted) for _ in request.samples]
            logits = self._decoder.prefill(admitted)[rows]
        elif samples := list(self._running):
            logits = self._decoder.decode(samples)
        else:
            return []
        logits, requests = logits.float(), [sample.request for sample in samples]
        kept = [_narrow(row, request) for row, request in zip(logits, requests, strict=True)]
        temperatures = [request.temperature for request in requests]
        draws = _draw(logits, temperatures, [self._running[sample].random() for sample in samples])
        outcomes = zip(samples, draws, kept, strict=True)
        finished = [sample for sample, draw, ids in outcomes if sample.append(*draw, ids)]
        for sample in finished:
            self._retire(sample)
        return finished

    def settle(self) -> list[Sample]:
        return []

    def load(self, weights: Weights) -> None:
        hf.assign_weights(self.model, weights)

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


def _narrow(logits: Tensor, request: Request) -> Ids | None:
    """Applies top-k and top-p to one row, in place. Returns the ids that are left."""
    if not request.top_k:
        return None
    top, ids = logits.topk(min(request.top_k, len(logits)))
    if request.top_p < 1:
        probabilities = (top / request.temperature).softmax(0)
        count = int((probabilities.cumsum(0) - probabilities < request.top_p).sum())
        top, ids = top[:count], ids[:count]
    logits.fill_(-torch.inf)[ids] = top
    return ids.int().cpu().numpy()


def _draw(logits: Tensor, temperatures: list[float], dice: list[float]) -> list[tuple[int, float]]:
    """By inverse CDF: far cheaper than torch.multinomial, and each sample brings its own dice."""
    scales = torch.tensor(temperatures, device=logits.device)[:, None]
    logprobs = (logits.float() / scales).log_softmax(-1)
    cdf = logprobs.exp().cumsum(-1, dtype=torch.float64)
    points = torch.tensor(dice, dtype=torch.float64, device=logits.device)[:, None] * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, points, right=True).clamp_(max=cdf.shape[1] - 1)
    return list(zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True))
