"""vLLM's engine core, driven in this process.

vLLM's front end would add a process hop and Python work for every token, and would deliver
old-weight tokens after a pause. Stepping the core ourselves, a swap falls exactly between steps.
"""

import itertools
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from paceline.config import schema
from paceline.devices import synchronize, total_memory
from paceline.errors import PacelineError
from paceline.models.megatron_names import head_size
from paceline.models.spec import ModelSpec
from refit.plan import Weights
from rollout_svc.engines import Request, Sample

log = logging.getLogger(__name__)

_GIB = 1 << 30
_ROOM_FOR_TIES = 64


class VllmEngine:
    def __init__(
        self, settings: schema.Rollout, spec: ModelSpec, device: torch.device, shared: bool
    ) -> None:
        self.max_running, self._device = settings.max_running or 512, device
        self._core = _start_core(
            _engine_arguments(settings, spec, device, shared, self.max_running)
        )
        self._vocab_size = spec.vocab_size
        self._ids = map(str, itertools.count())
        self._samples: dict[str, Sample] = {}
        self._id_of: dict[Sample, str] = {}
        self._salt = 0

    @property
    def model(self) -> Any:
        return self._core.model_executor.driver_worker.get_model()

    def add(self, request: Request) -> None:
        for sample in request.samples:
            self._submit(sample)

    def cancel(self, request: Request) -> None:
        self._core.abort_requests([self._forget(s) for s in request.samples if s in self._id_of])

    def step(self) -> list[Sample]:
        outputs, executed = self._core.step_fn()
        self._core.post_step(executed)
        return list(self._collect(outputs[0].outputs)) if outputs else []

    def settle(self) -> list[Sample]:
        # With async scheduling, the next step is already on the GPU when one returns.
        finished = []
        self._core.pause_scheduler("keep", clear_cache=False)
        while self._core.batch_queue:
            finished += self.step()
        self._core.resume_scheduler()
        return finished

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        loaded = self.model.load_weights(weights)
        synchronize(self._device)
        if missed := {name for name, _ in self.model.named_parameters()} - loaded:
            raise PacelineError(f"vLLM got no weights for {min(missed)}")
        # A new salt hides every cached prefix. Samples that have not begun take it too.
        self._salt += 1
        unstarted = [sample for sample in self._id_of if not sample.tokens]
        self._core.abort_requests([self._forget(sample) for sample in unstarted])
        for sample in unstarted:
            self._submit(sample)

    def _submit(self, sample: Sample) -> None:
        from vllm import SamplingParams
        from vllm.v1.request import Request as CoreRequest

        request, name = sample.request, next(self._ids)
        top_k = min(request.top_k, self._vocab_size)
        # vLLM also keeps whatever ties with the k-th token, which in bf16 is common.
        kept = top_k + _ROOM_FOR_TIES if request.wants_kept else 0
        params = SamplingParams(
            max_tokens=request.max_new_tokens,
            temperature=request.temperature,
            seed=sample.seed % (1 << 63),
            top_k=top_k,
            top_p=request.top_p,
            logprobs=min(max(kept, request.alternatives), self._vocab_size),
            detokenize=False,
        )
        params.stop_token_ids = request.stop_ids  # Only ever searched, for each token: a set.
        self._samples[name], self._id_of[sample] = sample, name
        hasher, salt = self._core.request_block_hasher, str(self._salt)
        self._core.add_request(
            CoreRequest(name, request.prompt, params, None, cache_salt=salt, block_hasher=hasher)
        )

    def _collect(self, outputs: list[Any]) -> Iterator[Sample]:
        for output in outputs:
            sample = self._samples[output.request_id]
            if output.new_token_ids:
                (token,) = output.new_token_ids
                if sample.append(token, _logprob(output.new_logprobs, sample)):
                    self._forget(sample)
                    yield sample
                    continue
            if output.finish_reason is not None:
                raise PacelineError(f"vLLM ended a completion early: {output.finish_reason}")

    def _forget(self, sample: Sample) -> str:
        name = self._id_of.pop(sample)
        del self._samples[name]
        return name


def _logprob(report: Any, sample: Sample) -> float:
    """Of the token, whose entry is first. Notes what else the request wants of the report."""
    if count := sample.request.alternatives:
        top = report.logprob_token_ids[0, 1 : count + 1], report.logprobs[0, 1 : count + 1]
        sample.alternatives.append(list(zip(*(part.tolist() for part in top), strict=True)))
    if not sample.request.wants_kept:
        return report.logprobs.item(0)
    ids, logprobs = report.logprob_token_ids[0], report.logprobs[0]
    is_kept = np.isfinite(logprobs) & (ids != ids[0])
    is_kept[0] = True
    sample.kept.append(ids[is_kept].astype(np.int32))
    # The sum is 1 unless ties overflowed the report. Then both sides normalise over the same ids.
    return float(logprobs[0] - np.logaddexp.reduce(logprobs[is_kept]))


def _start_core(arguments: dict[str, Any]) -> Any:
    # One process needs no network, but vLLM still opens a group, by default on every interface.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout may carry results.
    from vllm import EngineArgs
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor

    config = EngineArgs(**arguments).create_engine_config()
    return EngineCore(config, Executor.get_class(config), log_stats=False)


def _engine_arguments(
    settings: schema.Rollout, spec: ModelSpec, device: torch.device, shared: bool, max_running: int
) -> dict[str, Any]:
    kv_bytes = _kv_cache_bytes(settings, spec, device, shared, max_running)
    log.info("vLLM's KV cache takes %.2f GiB", kv_bytes / _GIB)
    arguments = {
        "model": str(spec.folder),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "dtype": spec.dtype,
        "max_model_len": spec.max_length,
        "max_num_seqs": max_running,
        "max_num_batched_tokens": max(8192, max_running),
        "enable_prefix_caching": True,
        "logprobs_mode": "processed_logprobs",  # The raw ones ignore the temperature.
        "kv_cache_memory_bytes": kv_bytes,
        "gpu_memory_utilization": 0.01,  # With the size above, only a check of free memory.
        "distributed_executor_backend": "uni",
    }
    if device.type == "cuda":  # Decodes as fast as full compilation, and starts a minute sooner.
        return arguments | {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    return arguments | {"enforce_eager": True, "block_size": 32}


def _kv_cache_bytes(
    settings: schema.Rollout, spec: ModelSpec, device: torch.device, shared: bool, max_running: int
) -> int:
    if settings.kv_cache_gib:
        return int(settings.kv_cache_gib * _GIB)
    hf = spec.config.get_text_config()
    heads = getattr(hf, "num_key_value_heads", None) or hf.num_attention_heads
    per_token = 2 * hf.num_hidden_layers * heads * head_size(hf) * spec.dtype.itemsize
    longest = per_token * (spec.max_length + 256)  # Blocks are whole, and one is reserved.
    if shared or device.type == "cpu":
        room = total_memory(device) // 10
    else:
        room = int(0.9 * total_memory(device)) - _weights_and_stage(spec, device) - 4 * _GIB
    return max(longest, min(room, max_running * longest))


def _weights_and_stage(spec: ModelSpec, device: torch.device) -> int:
    from paceline.models.hf import weight_shapes

    size = sum(torch.Size(s).numel() for s in weight_shapes(spec).values()) * spec.dtype.itemsize
    return 2 * size if size <= total_memory(device) // 4 else size
