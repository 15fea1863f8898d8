"""vLLM's engine core, driven in this process.

vLLM's front end would add a process hop and Python work for every token, and would deliver
old-weight tokens after a pause. Stepping the core ourselves, a swap falls exactly between steps.
"""

import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.errors import PacelineError
from paceline.models.moe import unfused
from paceline.models.naming import FileNaming
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights
from paceline.torch_utils.devices import synchronize
from rollout_svc.engines.base import EngineConfig, Request, Sample

_ROOM_FOR_TIES = 64
_PLAIN = ("llama", "mistral", "qwen2", "qwen2_5_vl", "qwen3", "qwen3_vl")
"""Architectures whose weights vLLM uses just as it loads them, unless it quantises them."""


class VllmEngine:
    def __init__(self, setup: EngineConfig) -> None:
        self.max_running, self._setup = setup.settings.max_running or 512, setup
        self._as_in_files = _translator(setup.spec)
        # In the model's own folder vLLM would obey a quantization_config, or Mistral's params.json.
        self._folder = tempfile.TemporaryDirectory()
        setup.spec.save_without_weights(self._folder.name)
        own = replace(setup, spec=replace(setup.spec, folder=Path(self._folder.name)))
        self._core = _start_core(own, self.max_running)
        self._dummies = {name: _corner(p) for name, p in self.model.named_parameters()}
        self._vocab_size = setup.spec.vocab_size
        self._ids = map(str, itertools.count())
        self._samples: dict[str, Sample] = {}
        self._id_of: dict[Sample, str] = {}
        self._salt = 0

    @property
    def model(self) -> Any:
        return self._core.model_executor.driver_worker.get_model()

    def add(self, request: Request) -> None:
        self._submit_all(request.samples)

    def cancel(self, request: Request) -> None:
        self._core.abort_requests([self._forget(s) for s in request.samples if s in self._id_of])

    def step(self) -> list[Sample]:
        outputs, executed = self._core.step_fn()
        self._core.post_step(executed)
        return list(self._collect(outputs[0].outputs)) if outputs else []

    def drain(self) -> list[Sample]:
        # With async scheduling, the next step is already on the GPU when one returns.
        finished = []
        self._core.pause_scheduler("keep", clear_cache=False)
        while self._core.batch_queue:
            finished += self.step()
        self._core.resume_scheduler()
        return finished

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        from rollout_svc.engines.vllm.compat import reloading

        spec, model = self._setup.spec, self.model
        is_quantized = self._core.vllm_config.model_config.quantization is not None
        # Kernels keep quantised weights, experts and latent attention in layouts of their own.
        is_plain = spec.config.model_type in _PLAIN and not is_quantized
        with contextlib.nullcontext() if is_plain else reloading(model, self._core.vllm_config):
            loaded = model.load_weights(self._as_in_files(weights))
        synchronize(self._setup.device)
        expected = {name for name, _ in model.named_parameters()}
        expected -= {name for name in expected if is_quantized and name.endswith("_scale")}
        missed = {*map(_short, expected)} - {*map(_short, loaded)}
        if missed := missed or expected & self._still_dummies():
            raise PacelineError(
                f"vLLM got no weights for {min(missed)}, so it cannot be refitted with this "
                f"{spec.config.model_type} model: use rollout.engine=transformers"
            )
        self._dummies = {}
        # A new salt hides every cached prefix. Samples that have not begun take it too.
        self._salt += 1
        unstarted = [sample for sample in self._id_of if not sample.tokens]
        self._core.abort_requests([self._forget(sample) for sample in unstarted])
        self._submit_all(unstarted)

    def sleep(self) -> None:
        self.drain()
        self._core.sleep(level=1)  # The weights wait on the host: not every turn brings new ones.

    def wake(self) -> None:
        self._core.wake_up()

    def _still_dummies(self) -> set[str]:
        """Returns the parameters that keep the random numbers which vLLM started with.

        Some of its loaders, such as GPT-OSS's, report weights that a reload then discards.
        """
        now = dict(self.model.named_parameters())
        return {
            name
            for name, dummy in self._dummies.items()
            if dummy.any() and torch.equal(dummy, _corner(now[name]))
        }

    def _submit_all(self, samples: list[Sample]) -> None:
        from rollout_svc.engines.vllm.images import features

        vision, salt = self._setup.spec.vision, str(self._salt)
        for request, own in itertools.groupby(samples, lambda sample: sample.request):
            seen = features(vision, request, salt) if vision and request.images else None
            for sample in own:
                self._submit(sample, cache_salt=salt, mm_features=seen)

    def _submit(self, sample: Sample, **options: Any) -> None:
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
        options["block_hasher"] = self._core.request_block_hasher
        self._core.add_request(CoreRequest(name, request.prompt, params, None, **options))

    def _collect(self, outputs: list[Any]) -> Iterator[Sample]:
        for output in outputs:
            sample = self._samples[output.request_id]
            if output.new_token_ids:
                (token,) = output.new_token_ids
                if self._setup.reports_experts:
                    sample.experts += output.routed_experts.astype(np.uint8).tobytes()
                if sample.append(token, _logprob(output.new_logprobs, sample)):
                    name = self._forget(sample)
                    if output.finish_reason is None:  # Not every release reads the stop ids late.
                        self._core.abort_requests([name])
                    yield sample
                    continue
            if output.finish_reason is not None:
                raise PacelineError(f"vLLM ended a completion early: {output.finish_reason}")

    def _forget(self, sample: Sample) -> str:
        name = self._id_of.pop(sample)
        del self._samples[name]
        return name


def _translator(spec: ModelSpec) -> Callable[[Weights], Weights]:
    """Returns what renames a version's tensors as in a model's files, which vLLM's loaders take."""
    if spec.config.model_type in (*_PLAIN, "qwen2_moe", "qwen3_moe"):
        return functools.partial(unfused, spec.config)  # It copies nothing.
    return FileNaming.usual(spec).translate


def _corner(parameter: torch.Tensor) -> torch.Tensor:
    """Returns a few of its numbers, or none if it holds indices."""
    corner = parameter.detach()[(slice(4),) * parameter.ndim].to("cpu", copy=True)
    return corner.float() if parameter.is_floating_point() else torch.empty(0)


def _short(name: str) -> str:
    """vLLM reports experts as loaded without this part of their name."""
    return name.replace(".routed_experts.", ".")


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


def _start_core(setup: EngineConfig, max_running: int) -> Any:
    if setup.settings.nodes == 1:  # vLLM opens groups even then, by default on every interface.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")  # stdout may carry results.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm.distributed import destroy_model_parallel
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor import Executor

    from rollout_svc.engines.vllm import arguments, blocks, compat, router

    if setup.spec.config.model_type == "qwen3_moe":
        router.score_in_float32()
        destroy_model_parallel()  # An earlier, dense model's groups lack the one for experts.
    config = arguments.engine_config(setup, max_running)
    core = EngineCore(config, Executor.get_class(config), False)  # No statistics.
    if compat.KNOWS_CACHE_MANAGER:
        blocks.skip_within_blocks(core.scheduler.kv_cache_manager)
    if setup.settings.time_shared:
        _sleep_beside_others(core.model_executor.driver_worker)
    return core


def _sleep_beside_others(worker: Any) -> None:
    """vLLM's last act in falling asleep asserts that no other process took memory meanwhile."""
    sleep = worker.sleep

    def forgiving(level: int) -> None:
        try:
            sleep(level)
        except AssertionError as error:
            if "increased after sleeping" not in str(error):
                raise

    worker.sleep = forgiving
