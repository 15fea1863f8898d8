"""Launches bursts of decode steps, and reads their results while the next burst runs."""

import logging
from collections import deque
from collections.abc import Iterator

import numpy as np
import torch

from paceline.models.moe import Routers
from paceline.models.packed.cache import cache_latents
from paceline.models.packed.forward import pack
from paceline.models.probe import probe
from paceline.models.weights import SharedWeights, Weights
from paceline.torch_utils.devices import synchronize
from paceline.torch_utils.offload import Offloader
from rollout_svc.engines.base import Engine, EngineConfig, Request, Sample, StepOutput
from rollout_svc.engines.embedded.cache_size import empty_cache
from rollout_svc.engines.embedded.loader import Loader
from rollout_svc.engines.embedded.model_runner import Burst, ModelRunner
from rollout_svc.engines.embedded.padded import PaddedEngine
from rollout_svc.engines.embedded.pages import PageAllocator
from rollout_svc.engines.embedded.scheduler import Scheduler, Sequence

log = logging.getLogger(__name__)

BURST_STEPS = {"cuda": 4, "cpu": 1}
"""The steps that are launched together. With more than one, a second burst is queued behind."""


def embedded_engine(config: EngineConfig) -> Engine:
    path = probe(config.spec)
    log.log(logging.INFO if path.is_packed else logging.WARNING, "The engine takes %s", path)
    return TransformersEngine(config) if path.is_packed else PaddedEngine(config, path)


class TransformersEngine:
    """Decodes Transformers' own layers with continuous batching over a paged KV cache."""

    def __init__(self, config: EngineConfig) -> None:
        is_gpu, settings = config.device.type == "cuda", config.settings
        self._prefill_tokens = settings.max_batch_tokens or (8192 if is_gpu else 2048)
        self._config, self._burst_steps = config, BURST_STEPS[config.device.type]
        self._loader = Loader(config)
        self.model = self._loader.model
        pack(self.model)
        cache_latents(self.model)
        self._routers, self._offloader = Routers(self.model), Offloader(self.model.parameters)
        self._in_flight: deque[Burst] = deque()
        self._allocate()
        with torch.no_grad():
            self.uses_graphs = self._runner.can_use_graphs()
            if self.uses_graphs:
                self._runner.use_new_graphs()
                self._runner.capture_plain_graphs()

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, samples: list[Sample]) -> None:
        self.scheduler.cancel(samples)
        self._drop_idle_bursts()

    @torch.no_grad()
    def step(self) -> StepOutput:
        has_launched = self._launch()
        # The GPU works on the newest burst while the host reads the one before it.
        kept_in_flight = 1 if has_launched and self._burst_steps > 1 else 0
        return self._collect() if len(self._in_flight) > kept_in_flight else StepOutput(num_steps=0)

    def drain(self) -> Iterator[StepOutput]:
        while self._in_flight:
            yield self._collect()

    def update_weights(self, weights: Weights) -> None:
        addresses = self._loader.addresses()
        try:
            self._loader.load(weights)
        finally:
            self.scheduler.forget_prefixes()
            if self.uses_graphs and self._loader.addresses() != addresses:
                self._runner.use_new_graphs()
        if self.uses_graphs and isinstance(weights, SharedWeights):
            with torch.no_grad():
                self._runner.capture_plain_graphs()

    def sleep(self) -> None:
        synchronize(self._config.device)
        del self._runner
        self._offloader.offload()

    def wake(self) -> None:
        self._offloader.restore()
        self._allocate()
        if self.uses_graphs:
            self._runner.use_new_graphs()

    @torch.no_grad()
    def _allocate(self) -> None:
        config = self._config
        cache, self.max_running = empty_cache(config, self.model)
        self._runner = ModelRunner(
            config, self.model, self._routers, cache, self.max_running, self._burst_steps
        )
        # A cached prefix comes without the experts of its tokens, and without its recurrent state.
        # It is also rounded as in the batch that computed it.
        caches_prefixes = not (config.reports_experts or cache.states or config.deterministic)
        pages = PageAllocator(cache.num_pages, cache.page_size)
        self.scheduler = Scheduler(pages, self.max_running, caches_prefixes)

    def _launch(self) -> bool:
        """Prefills what there is room for, and starts a burst. Returns whether it started one."""
        scheduler = self.scheduler
        self._runner.prefill(scheduler.schedule_prefill(self._prefill_tokens))
        while not scheduler.reserve(self._burst_steps):
            if self._in_flight:  # Those steps may free pages, and must end before any is taken.
                return False
            scheduler.preempt()
        if not (sequences := scheduler.schedule_decode(self._burst_steps)):
            return False
        self._in_flight.append(self._runner.decode(sequences, scheduler.new_pages))
        scheduler.new_pages.clear()
        return True

    def _collect(self) -> StepOutput:
        burst = self._in_flight.popleft()
        results, output = burst.wait(), StepOutput(num_steps=self._burst_steps)
        counts = (results["tokens"] >= 0).sum(1).tolist()
        tokens, logprobs = results.pop("tokens").tolist(), results.pop("logprobs").tolist()
        for row, (sequence, count) in enumerate(zip(burst.sequences, counts, strict=True)):
            sample = sequence.sample
            if sample not in self.scheduler.running:  # It has finished, or was cancelled.
                continue
            new_tokens = tokens[row][:count]
            output.samples.append(sample)
            output.tokens.append(new_tokens)
            output.logprobs.append(logprobs[row][:count])
            if results:
                _add_reports(output, sequence, {k: v[row, :count] for k, v in results.items()})
            if reason := sample.request.finish_reason(new_tokens[-1], len(sample.tokens) + count):
                output.finish_reasons[sample] = reason
                self.scheduler.finish(sequence, new_tokens)
        self._drop_idle_bursts()
        return output

    def _drop_idle_bursts(self) -> None:
        if not self.scheduler.running:
            self._in_flight.clear()


def _add_reports(output: StepOutput, sequence: Sequence, results: dict[str, np.ndarray]) -> None:
    """Adds what a sequence's request wants besides tokens. Each result is [steps, ...]."""
    sample = sequence.sample
    if sample.request.returns_top_k_ids:
        output.top_k_ids[sample] = [ids[ids >= 0] for ids in results["top_k_ids"]]
    if count := sample.request.params.top_logprobs:
        ids, logprobs = (results[name][:, :count].tolist() for name in ("top_ids", "top_logprobs"))
        steps = zip(ids, logprobs, strict=True)
        output.top_logprobs[sample] = [list(zip(*step, strict=True)) for step in steps]
    if "experts" in results:
        # After a pre-emption, the experts of the tokens that were recomputed are known already.
        prompt_experts = b"" if sample.tokens else sequence.prompt_experts
        output.experts[sample] = prompt_experts + results["experts"].tobytes()
