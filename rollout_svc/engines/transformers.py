"""The embedded engine: continuous batching over any Transformers causal LM."""

import random
from collections import deque

import torch
from torch import Tensor

from paceline.config import schema
from paceline.models import hf
from paceline.models.spec import ModelSpec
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
        temperatures = [sample.request.temperature or 1 for sample in samples]
        logits = logits.float() / torch.tensor(temperatures, device=logits.device)[:, None]
        for row, sample in zip(logits, samples, strict=True):
            _narrow(row, sample)
        # Negative dice stand for a greedy draw.
        dice = [self._running[s].random() if s.request.temperature else -1 for s in samples]
        draws = zip(samples, _draw(logits, dice), strict=True)
        finished = [sample for sample, draw in draws if sample.append(*draw)]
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


def _narrow(logits: Tensor, sample: Sample) -> None:
    """Applies top-k and top-p to one row in place, and notes what the request wants of it."""
    request = sample.request
    if request.temperature and (request.top_k or request.top_p < 1):
        top, ids = logits.topk(min(request.top_k or len(logits), len(logits)))
        if request.top_p < 1:
            probabilities = top.softmax(0)
            count = int((probabilities.cumsum(0) - probabilities < request.top_p).sum())
            top, ids = top[:count], ids[:count]
        logits.fill_(-torch.inf)[ids] = top
        if request.wants_kept:
            sample.kept.append(ids.int().cpu().numpy())
    if request.alternatives:
        top, ids = logits.log_softmax(0).topk(min(request.alternatives, len(logits)))
        sample.alternatives.append(list(zip(ids.tolist(), top.tolist(), strict=True)))


def _draw(logits: Tensor, dice: list[float]) -> list[tuple[int, float]]:
    """By inverse CDF: far cheaper than torch.multinomial, and each sample brings its own dice."""
    logprobs = logits.log_softmax(-1)
    cdf = logprobs.exp().cumsum(-1, dtype=torch.float64)
    points = torch.tensor(dice, dtype=torch.float64, device=logits.device)[:, None] * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, points, right=True).clamp_(max=cdf.shape[1] - 1)
    if min(dice) < 0:
        tokens = torch.where(points < 0, logits.argmax(1, keepdim=True), tokens)
    return list(zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True))
