"""Chooses an engine, and starts it on as many ranks as it needs."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from paceline.config.rollout import RolloutConfig
from paceline.config.schema import MAX_IMAGE_TOKENS, ModelConfig
from paceline.distributed.worker import Calls
from paceline.distributed.worker_group import WorkerGroup
from paceline.errors import PacelineError
from paceline.extras import is_installed, require_installed
from paceline.models.megatron.weight_map import why_unsupported
from paceline.models.spec import ModelSpec
from paceline.models.validate import check_replica
from paceline.torch_utils.devices import default_device
from rollout_svc.engines.base import Engine, EngineConfig
from rollout_svc.engines.lockstep import Follower, Leader

log = logging.getLogger(__name__)

_KNOWN_TO_VLLM = ("llama", "mistral", "qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl")
_BLACKWELL = 10  # Its compute capability.


def make_engine(setup: EngineConfig, workers: WorkerGroup) -> Engine:
    """Its weights are unset. `workers` gets the engine's other ranks."""
    name, reason = _choose(setup)
    settings, spec = setup.settings.model_copy(update={"engine": name}), setup.spec
    setup = replace(setup, settings=settings)
    _check(setup)
    log.info("Engine: %s, as %s", name, reason)
    job = {
        "role": "engine",
        "settings": settings.model_dump_json(),
        "files": spec.files() if settings.ranks > 1 else {},
        "model": {"dtype": str(spec.dtype).removeprefix("torch."), "max_length": spec.max_length},
        "shares_gpu": setup.shares_gpu,
        "reports_experts": setup.reports_experts,
    }
    workers.start(
        settings.ranks,
        job,
        on_loopback=setup.on_loopback,
        shares_gpus=setup.shares_gpu or settings.time_shared,
        nodes=settings.nodes,
        rendezvous=setup.rendezvous,
    )
    with workers.surface_worker_errors():
        engine = _build(setup)
    return Leader(engine, workers, setup) if workers.size > 1 else engine


def engine_calls(
    settings: str, files: dict[str, bytes], model: dict[str, Any], **rest: Any
) -> Calls:
    """Builds a rank other than 0, which may be on a machine that lacks the model's folder."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        # The files have the limit on images in them already.
        own = ModelConfig(name=folder, max_image_tokens=MAX_IMAGE_TOKENS, **model)
        spec = ModelSpec.of(Path(folder), own, device := default_device(), 0)
        setup = EngineConfig(RolloutConfig.model_validate_json(settings), spec, device, **rest)
        return Follower(_build(setup), setup).calls()


def _build(setup: EngineConfig) -> Engine:
    if setup.settings.engine == "vllm":
        from rollout_svc.engines.vllm.engine import VllmEngine

        return VllmEngine(setup)
    if setup.settings.batching == "static":
        from rollout_svc.engines.megatron.static import StaticEngine

        return StaticEngine(setup)
    if setup.settings.engine == "megatron":
        from rollout_svc.engines.megatron.dynamic import DynamicEngine

        return DynamicEngine(setup)
    from rollout_svc.engines.embedded.engine import TransformersEngine

    return TransformersEngine(setup)


def _choose(setup: EngineConfig) -> tuple[str, str]:
    settings, kind = setup.settings, setup.spec.config.model_type
    if settings.engine != "auto":
        return settings.engine, "configured"
    if settings.ranks > 1:
        return "megatron" if settings.needs_megatron else "vllm", "the parallel sizes need it"
    if setup.device.type != "cuda":
        return "transformers", "there is no GPU"
    if not is_installed("vllm"):
        return "transformers", "vLLM is not installed"
    if kind not in _KNOWN_TO_VLLM:
        return "transformers", f"refitting {kind} into vLLM is untested"
    return "vllm", "it is installed and there is a GPU"


def _check(setup: EngineConfig) -> None:
    settings, spec = setup.settings, setup.spec
    check_replica(settings, spec.dims, spec.max_length, spec.dtype.itemsize)
    if settings.engine == "megatron" and (lacking := why_unsupported(spec.config)):
        raise PacelineError(
            f"Megatron's engine does not support {lacking}: use rollout.engine=vllm or transformers"
        )
    if settings.quantization == "mxfp8" and (
        setup.device.type != "cuda" or torch.cuda.get_device_capability()[0] < _BLACKWELL
    ):
        raise PacelineError(
            "rollout.quantization=mxfp8 needs a Blackwell GPU, the first whose tensor cores take a "
            "scale for each block of 32 numbers: use fp8"
        )
    if settings.engine != "transformers":
        require_installed(settings.engine, "rollout.engine")
