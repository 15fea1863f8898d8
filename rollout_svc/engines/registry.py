"""Chooses an engine, and starts it on as many ranks as it needs."""

import gc
import logging
import pkgutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from paceline.config.rollout import RolloutConfig
from paceline.config.schema import MAX_IMAGE_TOKENS, ModelConfig
from paceline.distributed.worker_group import WorkerGroup
from paceline.errors import PacelineError
from paceline.extras import is_installed, require_installed
from paceline.models.lora.layout import AdapterLayout
from paceline.models.megatron.support import check_engine
from paceline.models.probe import probe
from paceline.models.spec import ModelSpec
from paceline.models.transfer import write_files
from paceline.models.validate import check_replica
from paceline.torch_utils.devices import default_device
from rollout_svc.engines.base import Engine, EngineConfig, UnsupportedModelError
from rollout_svc.engines.lockstep import Follower, Leader

log = logging.getLogger(__name__)

ENGINES = {
    "transformers": "rollout_svc.engines.embedded.engine:embedded_engine",
    "vllm": "rollout_svc.engines.vllm.engine:VllmEngine",
    "megatron": "rollout_svc.engines.megatron.dynamic:DynamicEngine",
    "megatron-static": "rollout_svc.engines.megatron.static:StaticEngine",
}
"""Each builds an engine from an `EngineConfig`, and is imported only when it is chosen."""

_BLACKWELL_CAPABILITY = 10
_MANY_EXPERT_PARAMETERS = 4e9
"""Past this, the experts' kernels are expected to outweigh vLLM's host work. It is an estimate."""


def make_engine(config: EngineConfig, workers: WorkerGroup) -> Engine:
    """Returns an engine whose weights are not set yet. `workers` starts its other ranks."""
    try:
        return _start(config, workers, *_choose(config))
    except UnsupportedModelError as error:
        if config.settings.engine != "auto" or config.settings.ranks > 1:
            raise PacelineError(f"{error}. Try rollout.engine=transformers") from None
        log.warning("%s. The embedded engine takes its place", error)
    gc.collect()  # Until now, the error's traceback held the other engine.
    torch.cuda.empty_cache()
    return _start(config, workers, "transformers", "no other can serve the model")


def _start(config: EngineConfig, workers: WorkerGroup, name: str, reason: str) -> Engine:
    settings, spec = config.settings.model_copy(update={"engine": name}), config.spec
    config = replace(config, settings=settings)
    _check(config)
    log.info("Engine: %s, as %s", name, reason)
    model = {"dtype": str(spec.dtype).removeprefix("torch."), "max_length": spec.max_length}
    if spec.code_source:
        model |= spec.code_source.model_dump(include={"name", "revision", "trust_remote_code"})
    job = {
        "role": "engine",
        "settings": settings.model_dump_json(),
        "files": spec.files() if settings.ranks > 1 else {},
        "model": model,
        "shares_gpu": config.shares_gpu,
        "reports_experts": config.reports_experts,
        "adapters": config.adapters and config.adapters.to_json(),
    }
    workers.start(
        settings.ranks,
        job,
        on_loopback=config.on_loopback,
        shares_gpus=config.shares_gpu or settings.time_shared,
        nodes=settings.nodes,
        rendezvous=config.rendezvous,
    )
    with workers.surface_worker_errors():
        engine = _build(config)
    return Leader(engine, workers, config) if workers.size > 1 else engine


def build_follower(
    settings: str, files: dict[str, bytes], model: dict[str, Any], **rest: Any
) -> Follower:
    """Builds a rank other than 0, which may be on a machine that lacks the model's folder."""
    with tempfile.TemporaryDirectory() as folder:
        # The files have the limit on images in them already.
        defaults = {"name": folder, "max_image_tokens": MAX_IMAGE_TOKENS}
        model_config = ModelConfig.model_validate(defaults | model)
        write_files(Path(folder), files, model_config)
        device = default_device()
        spec = ModelSpec.of(Path(folder), model_config, device, 0)
        rest["adapters"] = rest["adapters"] and AdapterLayout.from_json(rest["adapters"])
        config = EngineConfig(RolloutConfig.model_validate_json(settings), spec, device, **rest)
        return Follower(_build(config), config)


def _build(config: EngineConfig) -> Engine:
    name = "megatron-static" if config.settings.batching == "static" else config.settings.engine
    return pkgutil.resolve_name(ENGINES[name])(config)


def _choose(config: EngineConfig) -> tuple[str, str]:
    """Returns the name of the engine to use, and the reason for it."""
    settings = config.settings
    if settings.engine != "auto":
        return settings.engine, "configured"
    if settings.ranks > 1:
        return "megatron" if settings.needs_megatron else "vllm", "the parallel sizes need it"
    if config.device.type != "cuda":
        return "transformers", "there is no GPU"
    if config.adapters and (layer := config.adapters.needs_transformers):
        return "transformers", f"no other applies the adapter of {layer}"
    if config.adapters and (config.shares_gpu or config.adapters.has_experts):
        return "transformers", "it can share LoRA's frozen weights, and adapt experts"
    if not is_installed("vllm"):
        return "transformers", "vLLM is not installed"
    if config.spec.dims.expert_parameters > _MANY_EXPERT_PARAMETERS:
        return "vllm", "its kernels are tuned for a large mixture of experts"
    if not probe(config.spec).is_packed:
        return "vllm", "the embedded engine would pad this model's batches"
    return "transformers", "it is the fastest on one GPU"


def _check(config: EngineConfig) -> None:
    settings, spec = config.settings, config.spec
    check_replica(settings, spec.dims, spec.max_length, spec.dtype.itemsize)
    layer = config.adapters and config.adapters.needs_transformers
    if layer and settings.engine != "transformers":
        raise PacelineError(f"the adapter of {layer} needs rollout.engine=transformers")
    if settings.engine == "megatron":
        check_engine(spec, settings)
    if settings.quantization == "mxfp8" and (
        config.device.type != "cuda"
        or torch.cuda.get_device_capability()[0] < _BLACKWELL_CAPABILITY
    ):
        raise PacelineError(
            "rollout.quantization=mxfp8 needs a Blackwell GPU, the first whose tensor cores take a "
            "scale for each block of 32 numbers: use fp8"
        )
    if settings.engine != "transformers":
        require_installed(settings.engine, "rollout.engine")
