"""The engine for Megatron's static batching.

Its context and model wrapper are stepped from here. `StaticInferenceEngine`'s loop around them
takes one sampling setting and one end id for a whole batch, and cannot pause for a refit.
"""

from collections.abc import Iterator

import torch
from megatron.core import parallel_state
from megatron.core.inference.communication_utils import broadcast_from_last_pipeline_stage
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
    GPTInferenceWrapper,
)
from megatron.core.inference.utils import InferenceMode
from torch import Tensor

from rollout_svc.engines.base import EngineConfig, Sample, StepOutput
from rollout_svc.engines.megatron.base import MegatronEngine
from rollout_svc.engines.megatron.batches import StaticBatch
from rollout_svc.engines.megatron.images import Span


class StaticEngine(MegatronEngine):
    """Decodes with one rectangular KV cache, and runs each batch to its end."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config, StaticBatch)
        self.max_running = config.settings.max_running or 64
        self._allocate(self.max_running, self.max_running * config.spec.max_length)
        self._context = StaticInferenceContext(self.max_running, config.spec.max_length)
        self._wrapper = GPTInferenceWrapper(self.model, self._context)
        self._batch: list[Sample] = []
        self._running: set[Sample] = set()
        self._position = 0
        """All rows are at this position, so the rest of a longer prompt goes in token by token."""

    def cancel(self, samples: list[Sample]) -> None:
        super().cancel(samples)
        self._running -= set(samples)

    def step(self) -> StepOutput:
        if self._running:
            rows = [[self._token(sample, self._position)] for sample in self._batch]
        elif self._waiting:
            count = min(len(self._waiting), self.max_running)
            self._batch = [self._waiting.popleft() for _ in range(count)]
            self._running, self._position = set(self._batch), 0
            self._wrapper.prep_model_for_inference()
            shortest = min(len(sample.request.prompt) for sample in self._batch)
            rows = [sample.request.prompt[:shortest] for sample in self._batch]
        else:
            return StepOutput()
        logits = self._forward(torch.tensor(rows, device=self._config.device))
        due = {
            row: sample
            for row, sample in enumerate(self._batch)
            if sample in self._running and len(sample.request.prompt) <= self._position
        }
        output = self._draw(logits[list(due)], list(due.values())).read() if due else StepOutput()
        self._running.difference_update(output.finish_reasons)
        return output

    def drain(self) -> Iterator[StepOutput]:
        """Finishes the batch's prefill, so that no prompt is split between two versions."""
        while not all(sample.tokens for sample in self._running):
            yield self.step()

    def sleep(self) -> None:
        self._context.key_value_memory_dict.clear()
        super().sleep()

    def _token(self, sample: Sample, position: int) -> int:
        prompt = sample.request.prompt
        if sample not in self._running:
            return 0
        return prompt[position] if position < len(prompt) else sample.tokens[-1]

    def _forward(self, tokens: Tensor) -> Tensor:
        """Returns the last position's logits on every rank: [rows, vocabulary]."""
        inputs = {"tokens": tokens, "position_ids": None, "attention_mask": None}
        if self._images:
            positions = self._position, self._position + tokens.shape[1]
            self._images.prepare([Span(s.request, *positions) for s in self._batch], tokens.numel())
        with InferenceMode.active():
            logits = self._wrapper.run_one_forward_step(inputs)
        self._position += tokens.shape[1]
        self._context.enable_decode_mode()
        if self._config.settings.pipeline_parallel > 1:
            shape = [len(tokens), 1, self.model.vocab_size]
            group = parallel_state.get_pipeline_model_parallel_group()
            dtype = self._config.spec.dtype
            logits = broadcast_from_last_pipeline_stage(shape, dtype, logits, group)
        return logits[:, -1]
