"""Decodes padded batches with the model's own cache: slower, but right for any architecture."""

from collections import deque
from dataclasses import dataclass

import torch

from paceline.errors import PacelineError
from paceline.models.moe import Routers
from paceline.models.padded import PaddedDecoder, batches
from paceline.models.probe import ModelPath
from paceline.models.weights import Weights
from paceline.torch_utils.offload import Offloader
from rollout_svc.engines.base import EngineConfig, Request, Sample, StepOutput
from rollout_svc.engines.embedded.loader import Loader
from rollout_svc.engines.sampling import Draw


@dataclass(eq=False)
class _Batch:
    """Samples that were prefilled together. One that has ended leaves its row empty."""

    rows: list[Sample | None]
    decoder: PaddedDecoder

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample in self.rows if sample]


class PaddedEngine:
    """The embedded engine for a model that fails the probe of the fast path.

    No cache is ever edited, as each model has its own kind. Samples change batches by prefilling.
    """

    def __init__(self, config: EngineConfig, path: ModelPath) -> None:
        if config.settings.kv_cache_gib:
            raise PacelineError(f"rollout.kv_cache_gib cannot apply, as this model takes {path}")
        self.max_running = config.settings.max_running or 64
        self._prefill_tokens = config.settings.max_batch_tokens or 8192
        self._path, self._max_length = path, config.spec.max_length
        self._loader = Loader(config)
        self.model = self._loader.model
        Routers(self.model)  # They score in float32, as the learner's do.
        self._offloader = Offloader(self.model.parameters)
        self._waiting: deque[Request] = deque()
        self._batches: list[_Batch] = []

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def cancel(self, samples: list[Sample]) -> None:
        if samples[0].request in self._waiting:  # Its samples start all at once.
            self._waiting.remove(samples[0].request)
        self._drop(set(samples))

    @torch.no_grad()
    def step(self) -> StepOutput:
        self._regroup(self._admit())
        if not self._batches:
            return StepOutput()
        rows = [row for batch in self._batches for row in batch.rows]
        logits = torch.cat([batch.decoder.next_logits() for batch in self._batches])
        live = [index for index, row in enumerate(rows) if row]
        output = Draw(logits[live], [row for row in rows if row]).read()
        self._drop(set(output.finish_reasons))
        tokens = dict(zip(output.samples, output.tokens, strict=True))
        for batch in self._batches:
            batch.decoder.append([tokens[row][0] if row else -1 for row in batch.rows])
        return output

    def drain(self) -> list[StepOutput]:
        return []

    def update_weights(self, weights: Weights) -> None:
        self._loader.load(weights)

    def sleep(self) -> None:
        self._offloader.offload()

    def wake(self) -> None:
        self._offloader.restore()

    def _admit(self) -> list[Sample]:
        running, samples = sum(len(batch.samples) for batch in self._batches), list[Sample]()
        while self._waiting:
            taken = running + len(samples)
            if taken and taken + len(self._waiting[0].samples) > self.max_running:
                break
            samples += self._waiting.popleft().samples
        return samples

    def _regroup(self, samples: list[Sample]) -> None:
        """Starts new samples, together with those of each batch that is smaller or half empty.

        So there are few batches, and a sample is prefilled again only when its batch doubles or
        halves, or when padding has made that batch as long as the model allows.
        """
        for batch in sorted(self._batches, key=lambda batch: len(batch.samples)):
            is_small = len(batch.samples) <= max(len(samples), len(batch.rows) // 2)
            can_merge = is_small and len(self._split(samples + batch.samples)) == 1
            if can_merge or batch.decoder.width > self._max_length:
                self._batches.remove(batch)
                samples += batch.samples
        for part in self._split(samples):
            sequences = [sample.request.prompt + sample.tokens for sample in part]
            decoder = PaddedDecoder(self.model, sequences, self._path.uses_cache)
            self._batches.append(_Batch([*part], decoder))

    def _split(self, samples: list[Sample]) -> list[list[Sample]]:
        lengths = [len(sample.request.prompt) + len(sample.tokens) for sample in samples]
        parts = batches(lengths, self._prefill_tokens, self._path.pads)
        return [[samples[index] for index in part] for part in parts]

    def _drop(self, samples: set[Sample]) -> None:
        for batch in self._batches:
            batch.rows = [None if row in samples else row for row in batch.rows]
        self._batches = [batch for batch in self._batches if batch.samples]
