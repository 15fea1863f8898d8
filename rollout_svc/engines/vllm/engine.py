"""The vLLM engine, which steps vLLM's `EngineCore` in this process."""

import contextlib
import itertools
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.errors import PacelineError, first_line
from paceline.models import hf
from paceline.models.head import decoder_of
from paceline.models.lora.layout import are_adapters
from paceline.models.packed.cache import CacheLayout
from paceline.models.packed.forward import pack
from paceline.models.probe import probe
from paceline.models.weights import Weights
from paceline.torch_utils.devices import synchronize
from rollout_svc.engines.base import (
    EngineConfig,
    Request,
    Sample,
    StepOutput,
    UnsupportedModelError,
)
from rollout_svc.engines.kv_budget import running_within_budget
from rollout_svc.engines.vllm.adapters import Adapters
from rollout_svc.engines.vllm.core import restoring_globals, start_core
from rollout_svc.engines.vllm.loader import Loader
from rollout_svc.engines.vllm.probe import verify

log = logging.getLogger(__name__)

_MAX_RUNNING = 512
_ROOM_FOR_TIES = 64


class VllmEngine:
    """Steps vLLM's engine core directly, so that a refit falls exactly between two steps.

    vLLM's front end would add a process hop and Python work for every token, and would deliver
    old-weight tokens after a pause.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.max_running, self._config = _max_running(config), config
        spec = config.spec
        self._vocab_size, self._expert_id_type = spec.vocab_size, f"<u{spec.dims.expert_id_bytes}"
        self._ids = map(str, itertools.count())
        self._samples: dict[str, Sample] = {}
        self._id_of: dict[Sample, str] = {}
        self._cache_salt = 0
        # In the model's own folder vLLM would obey a quantization_config, or Mistral's params.json.
        self._folder = tempfile.TemporaryDirectory()
        spec.save_without_weights(self._folder.name)
        staged = replace(config, spec=replace(spec, folder=Path(self._folder.name)))
        on_failure = contextlib.ExitStack()
        try:
            self._loader = Loader(spec)  # While vLLM starts, it replaces Transformers' configs.
            with restoring_globals():
                self._core = start_core(staged, self.max_running, on_failure, self._on_built)
                from rollout_svc.engines.vllm.images import ImageFeatures

                self._images = spec.vision and ImageFeatures(spec.vision, self._core.vllm_config)
            verify(self, self._loader, self._adapters, config)
        except Exception as error:
            log.debug("vLLM failed to start", exc_info=True)
            if config.settings.ranks == 1:  # No other engine would take the place of several.
                on_failure.close()
            kind = "" if isinstance(error, PacelineError) else f"{type(error).__name__}: "
            cause = kind + first_line(error).rstrip(".")
            reason = f"vLLM cannot serve this {spec.config.model_type} model: {cause}"
            raise UnsupportedModelError(reason) from None

    @property
    def model(self) -> Any:
        return self._core.model_executor.driver_worker.get_model()

    def add(self, request: Request) -> None:
        self._submit_all(request.samples)

    def cancel(self, samples: list[Sample]) -> None:
        self._core.abort_requests([self._forget(s) for s in samples if s in self._id_of])

    def step(self) -> StepOutput:
        outputs, executed = self._core.step_fn()
        self._core.post_step(executed)
        return self._collect(outputs[0].outputs) if outputs else StepOutput()

    def drain(self) -> Iterator[StepOutput]:
        # With async scheduling, the next step is already on the GPU when one returns.
        self._core.pause_scheduler("keep", clear_cache=False)
        while self._core.batch_queue:
            yield self.step()
        self._core.resume_scheduler()

    def update_weights(self, weights: Weights) -> None:
        is_adapters, weights = are_adapters(weights)
        (self._adapters if is_adapters and self._adapters else self._loader).load(weights)
        synchronize(self._config.device)
        # A new salt hides every cached prefix. Samples that have not begun take it too.
        self._cache_salt += 1
        unstarted = [sample for sample in self._id_of if not sample.tokens]
        self._core.abort_requests([self._forget(sample) for sample in unstarted])
        self._submit_all(unstarted)

    def sleep(self) -> None:
        list(self.drain())
        self._core.sleep(level=1)  # The weights wait on the host: not every wake brings a refit.

    def wake(self) -> None:
        self._core.wake_up()

    def _on_built(self, model: Any, vllm_config: Any) -> None:
        config = self._config
        self._loader.model, self._loader.vllm_config = model, vllm_config
        like = torch.empty(0, dtype=config.spec.dtype, device=config.device)
        self._adapters = Adapters(config.adapters, self._loader, like) if config.adapters else None

    def _submit_all(self, samples: list[Sample]) -> None:
        salt = str(self._cache_salt)
        for request, group in itertools.groupby(samples, lambda sample: sample.request):
            features = self._images.of(request, salt) if self._images and request.images else None
            for sample in group:
                self._submit(sample, cache_salt=salt, mm_features=features)

    def _submit(self, sample: Sample, **options: Any) -> None:
        from vllm import SamplingParams
        from vllm.v1.request import Request as CoreRequest

        from rollout_svc.engines.vllm.patches import set_stop_ids

        request, request_id = sample.request, next(self._ids)
        top_k = min(request.params.top_k, self._vocab_size)
        # vLLM also keeps whatever ties with the k-th token, which in bf16 is common.
        num_top_k_ids = top_k + _ROOM_FOR_TIES if request.returns_top_k_ids else 0
        params = SamplingParams(
            max_tokens=request.params.max_tokens,
            temperature=request.params.temperature,
            seed=sample.seed % (1 << 63),
            top_k=top_k,
            top_p=request.params.top_p,
            logprobs=min(max(num_top_k_ids, request.params.top_logprobs), self._vocab_size),
            detokenize=False,
        )
        set_stop_ids(params, request.stop_ids)
        self._samples[request_id], self._id_of[sample] = sample, request_id
        options["block_hasher"] = self._core.request_block_hasher
        self._core.add_request(CoreRequest(request_id, request.prompt, params, None, **options))

    def _collect(self, core_outputs: list[Any]) -> StepOutput:
        """Converts vLLM's outputs. This runs for every token, on the core that limits decoding."""
        step = StepOutput()
        for output in core_outputs:
            sample, token = self._samples[output.request_id], None
            request = sample.request
            if output.new_token_ids:
                (token,) = output.new_token_ids
                step.samples.append(sample)
                step.tokens.append(output.new_token_ids)
                if request.returns_top_k_ids or request.params.top_logprobs:
                    step.logprobs.append([_read_report(output.new_logprobs, sample, step)])
                else:
                    step.logprobs.append([output.new_logprobs.logprobs.item(0)])
                if self._config.reports_experts:
                    step.experts[sample] = self._expert_bytes(output.routed_experts)
            if output.finish_reason is not None or token in request.stop_ids:
                reason = token is not None and request.finish_reason(token, len(sample.tokens) + 1)
                if not reason:
                    raise PacelineError(f"vLLM ended a completion early: {output.finish_reason}")
                step.finish_reasons[sample] = reason
                request_id = self._forget(sample)
                if output.finish_reason is None:  # Not every release reads the stop ids late.
                    self._core.abort_requests([request_id])
        return step

    def _expert_bytes(self, reported: Any) -> bytes:
        """Converts [tokens, layers, experts a token]. vLLM leaves a dense layer's ids at zero."""
        ids = np.where(reported.any(2, keepdims=True), reported, np.arange(reported.shape[2]))
        return ids.astype(self._expert_id_type).tobytes()

    def _forget(self, sample: Sample) -> str:
        request_id = self._id_of.pop(sample)
        del self._samples[request_id]
        return request_id


@torch.no_grad()
def _max_running(config: EngineConfig) -> int:
    """On a GPU, vLLM refuses to start unless its cache has a recurrent state for each sequence."""
    model = hf.empty_model(config.spec, torch.device("meta"))
    # Each kind of recurrent layer has a convolution. Other models are spared the probe.
    is_recurrent = any(isinstance(one, torch.nn.Conv1d) for one in decoder_of(model).modules())
    if not (is_recurrent and probe(config.spec).is_packed):
        return config.settings.max_running or _MAX_RUNNING
    model.set_experts_implementation("batched_mm")  # The others read the routers' choice.
    pack(model)
    return running_within_budget(config, _MAX_RUNNING, CacheLayout(model))


def _read_report(report: Any, sample: Sample, step: StepOutput) -> float:
    """Returns the token's logprob, the report's first. Adds what else is asked for to `step`."""
    if count := sample.request.params.top_logprobs:
        top = report.logprob_token_ids[0, 1 : count + 1], report.logprobs[0, 1 : count + 1]
        step.top_logprobs[sample] = [list(zip(*(part.tolist() for part in top), strict=True))]
    if not sample.request.returns_top_k_ids:
        return report.logprobs.item(0)
    ids, logprobs = report.logprob_token_ids[0], report.logprobs[0]
    in_top_k = np.isfinite(logprobs) & (ids != ids[0])
    in_top_k[0] = True
    step.top_k_ids[sample] = [ids[in_top_k].astype(np.int32)]
    # The sum is 1 unless ties overflowed the report. Then both sides normalise over the same ids.
    return float(logprobs[0] - np.logaddexp.reduce(logprobs[in_top_k]))
