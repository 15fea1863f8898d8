"""The engine for Megatron's dynamic batching."""

import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from megatron.core.inference.engine_factory import build_dynamic_inference_engine
from megatron.core.inference.sampling_params import SamplingParams
from megatron.core.inference.utils import InferenceMode
from torch import Tensor

from paceline.errors import PacelineError
from paceline.models.weights import Weights
from paceline.torch_utils.devices import to_device
from rollout_svc.engines.base import EngineConfig, Sample, StepOutput
from rollout_svc.engines.megatron import patches
from rollout_svc.engines.megatron.base import MegatronEngine
from rollout_svc.engines.megatron.batches import DynamicBatch
from rollout_svc.engines.megatron.images import Span
from rollout_svc.engines.megatron.settings import dynamic_settings, graph_options
from rollout_svc.engines.sampling import Draw

_NO_TOKENIZER = SimpleNamespace(eod=-1, bos=None, detokenize=lambda *_, **__: "")


class DynamicEngine(MegatronEngine):
    """Decodes with Megatron's continuous batching, paged KV cache and CUDA graphs.

    A step samples from the last forward pass and launches the next, which runs as the host works.
    """

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config, DynamicBatch, **graph_options(config))
        patches.silence_progress()
        inference_config, self.max_running = dynamic_settings(config, self._layout)
        self._allocate(inference_config.max_requests + 1, inference_config.max_tokens)
        if not self.model.pre_process:
            patches.pin_stage_input(self.model, inference_config.max_tokens)
        with InferenceMode.active():
            self._engine = build_dynamic_inference_engine(
                model=self.model, tokenizer=_NO_TOKENIZER, inference_config=inference_config
            )
        controller = self._engine.controller
        patches.replace_sampler(controller, self._sample_kernel)
        patches.compact_without_waiting(controller)
        controller.set_stop_word_finished_ids_callback(self._finished_ids)
        if self._images:
            patches.before_each_step(controller, self._prepare_images)
        self._request_ids = itertools.count()
        self._samples: dict[int, Sample] = {}
        self._output = StepOutput()
        self._unread: Draw | None = None

    def cancel(self, samples: list[Sample]) -> None:
        """Drops samples. Megatron cannot abort, so those that run end at their next token."""
        super().cancel(samples)
        dropped = set(samples)
        self._samples = {n: s for n, s in self._samples.items() if s not in dropped}

    def step(self) -> StepOutput:
        with InferenceMode.active():
            self._engine.resume()
            while self._waiting and len(self._samples) < self.max_running:
                self._submit(self._waiting.popleft())
            return self._advance()

    def drain(self) -> Iterator[StepOutput]:
        """Samples from the forward pass in flight, whose logits are of the present weights."""
        if patches.has_forward_in_flight(self._engine):
            with InferenceMode.active(), patches.launching_nothing(self._engine):
                output = self._advance()
            yield output

    def update_weights(self, weights: Weights) -> None:
        self._engine.suspend()  # The next step resumes it, which salts the prefix cache anew.
        super().update_weights(weights)

    def sleep(self) -> None:
        self._engine.suspend()
        super().sleep()

    def _advance(self) -> StepOutput:
        self._output = StepOutput(num_steps=0)
        ended = self._engine._run_coroutine_sync(self._engine.async_step())["finished_requests"]
        if early := next((r for r in ended if r.request_id in self._samples), None):
            raise PacelineError(f"Megatron ended a completion early: {early.status.name}")
        return self._output

    def _submit(self, sample: Sample) -> None:
        request_id, max_tokens = next(self._request_ids), sample.request.params.max_tokens
        self._samples[request_id] = sample
        params = SamplingParams(num_tokens_to_generate=max_tokens, termination_id=-1)
        request = sample.request
        prompt = self._images.marked_prompt(request) if self._images else request.prompt
        self._engine.add_request(request_id, prompt, params)

    def _prepare_images(self) -> None:
        assert self._images
        context = self._engine.context
        active = slice(context.paused_request_count, context.total_request_count)
        starts, lengths = context.request_kv_length_offsets, context.request_query_lengths
        columns = (one[active].tolist() for one in (context.request_ids, starts, starts + lengths))
        live = {} if context.is_creating_cuda_graphs else self._samples  # Its dummies reuse ids.
        spans = [
            Span(live[number].request if number in live else None, start, stop)
            for number, start, stop in zip(*columns, strict=True)
        ]
        self._images.prepare(spans, context.padded_active_token_count)

    def _sample_kernel(
        self, logits: Tensor, count: int, context: Any, *, output: Tensor, **_: Any
    ) -> None:
        request_ids = context.request_ids[context.paused_request_count :][:count].tolist()
        rows = [row for row, request_id in enumerate(request_ids) if request_id in self._samples]
        output.zero_()
        if rows:
            live = slice(count) if len(rows) == count else to_device(np.array(rows), logits.device)
            self._unread = self._draw(logits[live], [self._samples[request_ids[r]] for r in rows])
            output[live] = self._unread.tokens

    def _finished_ids(self, request_ids: list[int]) -> set[int]:
        """Reads the step's tokens. Megatron asks once it has launched the next forward pass."""
        if self._unread:
            self._output, self._unread = self._unread.read(), None
        if finished := self._output.finish_reasons:
            self._samples = {n: s for n, s in self._samples.items() if s not in finished}
        return set(request_ids) - self._samples.keys()
