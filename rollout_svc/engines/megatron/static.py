"""Megatron's static batching: one rectangular cache, and a batch that runs to its end.

Its context and model wrapper are stepped from here. `StaticInferenceEngine`'s loop around them
takes one sampling setting and one end id for a whole batch, and cannot pause for a refit.
"""

from collections import deque

import torch
from megatron.core import parallel_state
from megatron.core.inference.communication_utils import broadcast_from_last_pipeline_stage
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
    GPTInferenceWrapper,
)
from torch import Tensor

from rollout_svc.engines.base import EngineConfig, Request, Sample
from rollout_svc.engines.megatron.base import MegatronEngine, inferring


class StaticEngine(MegatronEngine):
    def __init__(self, setup: EngineConfig) -> None:
        super().__init__(setup)
        self.max_running = setup.settings.max_running or 64
        self._context = StaticInferenceContext(self.max_running, setup.spec.max_length)
        self._wrapper = GPTInferenceWrapper(self.model, self._context)
        self._waiting: deque[Sample] = deque()
        self._batch: list[Sample] = []
        self._live: set[Sample] = set()
        self._read = 0
        """Positions so far. All rows move together, so a long prompt is read token by token."""

    def add(self, request: Request) -> None:
        self._waiting += request.samples

    def cancel(self, request: Request) -> None:
        self._waiting = deque(s for s in self._waiting if s.request is not request)
        self._live -= set(request.samples)

    def step(self) -> list[Sample]:
        if self._live:
            rows = [[self._token(sample, self._read)] for sample in self._batch]
        elif self._waiting:
            count = min(len(self._waiting), self.max_running)
            self._batch = [self._waiting.popleft() for _ in range(count)]
            self._live, self._read = set(self._batch), 0
            self._wrapper.prep_model_for_inference()
            shortest = min(len(sample.request.prompt) for sample in self._batch)
            rows = [sample.request.prompt[:shortest] for sample in self._batch]
        else:
            return []
        logits = self._forward(torch.tensor(rows, device=self._setup.device))
        due = {
            row: sample
            for row, sample in enumerate(self._batch)
            if sample in self._live and len(sample.request.prompt) <= self._read
        }
        finished = self._draw(logits[list(due)], list(due.values()))[1] if due else []
        self._live -= set(finished)
        return finished

    def drain(self) -> list[Sample]:
        """No prompt is read half by one version and half by the next."""
        finished = []
        while not all(sample.tokens for sample in self._live):
            finished += self.step()
        return finished

    def sleep(self) -> None:
        self._context.key_value_memory_dict.clear()
        super().sleep()

    def _token(self, sample: Sample, position: int) -> int:
        prompt = sample.request.prompt
        if sample not in self._live:
            return 0
        return prompt[position] if position < len(prompt) else sample.tokens[-1]

    def _forward(self, tokens: Tensor) -> Tensor:
        """[rows, vocabulary], on every rank."""
        inputs = {"tokens": tokens, "position_ids": None, "attention_mask": None}
        with inferring():
            logits = self._wrapper.run_one_forward_step(inputs)
        self._read += tokens.shape[1]
        self._context.enable_decode_mode()
        if self._setup.settings.pipeline_parallel > 1:
            shape, stages = [len(tokens), 1, self.model.vocab_size], parallel_state
            logits = broadcast_from_last_pipeline_stage(
                shape, self._setup.spec.dtype, logits, stages.get_pipeline_model_parallel_group()
            )
        return logits[:, -1]
