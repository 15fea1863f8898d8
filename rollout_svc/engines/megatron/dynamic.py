"""Megatron's dynamic engine: continuous batching, a paged cache and CUDA graphs.

It schedules and computes, and Paceline draws: its own sampler knows no greedy request beside
others, no seed off the GPU, and no report of the ids that top-k kept.
"""

import asyncio
import itertools
import logging
import math
from collections import deque
from types import SimpleNamespace
from typing import Any

from megatron.core.inference.config import AsyncScheduleMode, InferenceConfig, KVCacheManagementMode
from megatron.core.inference.engine_factory import build_dynamic_inference_engine
from megatron.core.inference.engines.dynamic import engine
from megatron.core.inference.sampling_params import SamplingParams
from torch import Tensor

from paceline.errors import PacelineError, first_line
from paceline.models.memory import GIB
from paceline.models.weights import Weights
from rollout_svc.engines.base import EngineConfig, Request, Sample
from rollout_svc.engines.kv_budget import kv_cache_bytes
from rollout_svc.engines.megatron.base import MegatronEngine, inferring
from rollout_svc.engines.megatron.patches import provide_attention

_NO_TOKENIZER = SimpleNamespace(eod=-1, bos=None, detokenize=lambda *_, **__: "")

engine.logger.setLevel(logging.WARNING)  # It would report on every refit, and every graph.
engine.HAVE_TQDM = False


class DynamicEngine(MegatronEngine):
    def __init__(self, setup: EngineConfig) -> None:
        # Without TransformerEngine, experts take turns by sizes that the host must read.
        has_graphs = setup.device.type == "cuda" and not setup.spec.dims.experts
        graphs = {"cuda_graph_impl": "local", "inference_cuda_graph_scope": "block"}
        super().__init__(setup, **graphs | {"inference_rng_tracker": True} if has_graphs else {})
        self.max_running = setup.settings.max_running or 256
        config = _config(setup, self.max_running, has_graphs)
        if not self.model.pre_process:
            _receive_in_one_place(self.model, config.max_tokens)
        with inferring():
            self._engine = build_dynamic_inference_engine(
                model=self.model, tokenizer=_NO_TOKENIZER, inference_config=config
            )
        controller = self._engine.controller
        controller._sampling = SimpleNamespace(sample_kernel=self._sample)
        controller.set_stop_word_finished_ids_callback(self._ended)
        self._numbers = itertools.count()
        self._waiting: deque[Sample] = deque()
        self._samples: dict[int, Sample] = {}
        self._finished: list[Sample] = []
        self._unbooked: tuple[Any, ...] | None = None
        """The last step's outcome, which Megatron has yet to enter in its requests."""

    def add(self, request: Request) -> None:
        self._waiting += request.samples

    def cancel(self, request: Request) -> None:
        """Megatron cannot abort, so those that it has are ended at their next token."""
        self._waiting = deque(s for s in self._waiting if s.request is not request)
        self._samples = {n: s for n, s in self._samples.items() if s.request is not request}

    def step(self) -> list[Sample]:
        with inferring():
            self._engine.resume()
            while self._waiting and len(self._samples) < self.max_running:
                self._submit(self._waiting.popleft())
            self._engine._run_coroutine_sync(self._advance())
        finished, self._finished = self._finished, []
        return finished

    def drain(self) -> list[Sample]:
        return []

    def load(self, weights: Weights) -> None:
        self._suspend()  # The next step resumes it, which salts the prefix cache anew.
        super().load(weights)

    def sleep(self) -> None:
        self._suspend()
        super().sleep()

    async def _advance(self) -> None:
        """The forward pass yields once the GPU has its work, and the books are done meanwhile."""
        self._unbooked, _ = await asyncio.gather(self._engine.async_forward(), self._book())

    async def _book(self) -> None:
        outcome, self._unbooked = self._unbooked, None
        ended = (
            (await self._engine.async_bookkeep(*outcome))["finished_requests"] if outcome else []
        )
        if early := next((r for r in ended if r.request_id in self._samples), None):
            raise PacelineError(f"Megatron ended a completion early: {early.status.name}")

    def _suspend(self) -> None:
        self._engine._run_coroutine_sync(self._book())
        self._engine.suspend()

    def _submit(self, sample: Sample) -> None:
        request, number = sample.request, next(self._numbers)
        self._samples[number] = sample
        params = SamplingParams(num_tokens_to_generate=request.max_new_tokens, termination_id=-1)
        self._engine.add_request(number, request.prompt, params)

    def _sample(
        self, logits: Tensor, count: int, context: Any, *, output: Tensor, **_: Any
    ) -> None:
        numbers = context.request_ids[context.paused_request_count :][:count].tolist()
        rows = [row for row, number in enumerate(numbers) if number in self._samples]
        output.zero_()
        if rows:
            live = slice(count) if len(rows) == count else rows
            samples = [self._samples[numbers[row]] for row in rows]
            output[live], self._finished = self._draw(logits[live], samples)
        if self._finished:
            self._samples = {n: s for n, s in self._samples.items() if not s.finish_reason}

    def _ended(self, numbers: list[int]) -> set[int]:
        return set(numbers) - self._samples.keys()


def _receive_in_one_place(model: Any, max_tokens: int) -> None:
    """A later stage's CUDA graphs read their input from where it lay as they were captured."""
    place = next(model.parameters()).new_zeros(max_tokens, 1, model.config.hidden_size)
    accept = model.set_input_tensor
    model.set_input_tensor = lambda hidden: accept(place[: len(hidden)].copy_(hidden))


def _config(setup: EngineConfig, max_running: int, has_graphs: bool) -> Any:
    settings, length = setup.settings, setup.spec.max_length

    def padded(count: int, unit: int) -> int:  # Megatron pads each batch, and must have the room.
        return math.ceil(count / (unit := unit * settings.tensor_parallel)) * unit

    # Recomputing lets a suspended engine free its cache, and costs it its CUDA graphs.
    mode = KVCacheManagementMode["RECOMPUTE" if settings.time_shared else "PERSIST"]
    graphs = 4 if settings.time_shared else -1  # -1 is as many as `max_requests` calls for.
    arguments = {
        "max_sequence_length": length,
        "max_requests": padded(max_running, 4),
        "max_tokens": padded(settings.max_batch_tokens or max(8192, length, max_running), 64),
        "buffer_size_gb": kv_cache_bytes(setup, max_running) / GIB,
        "block_size_tokens": provide_attention(),
        "enable_prefix_caching": True,
        "kv_cache_management_mode": mode,
        "num_cuda_graphs": graphs if has_graphs else None,
        "use_cuda_graphs_for_non_decode_steps": False,
        # The other mode runs a step ahead, which would cross a refit with the old weights.
        "async_sched_mode": AsyncScheduleMode.LEGACY,
        "gc_mode": "default",
    }
    try:
        return InferenceConfig(**arguments | settings.engine_args)
    except (TypeError, ValueError, AssertionError) as error:
        raise PacelineError(f"Megatron refuses its settings: {first_line(error)}") from None
