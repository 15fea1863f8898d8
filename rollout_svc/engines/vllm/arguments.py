"""Translates Paceline's settings to vLLM's."""

import os
from typing import Any

import torch
from vllm import EngineArgs

from paceline.errors import PacelineError, first_line
from paceline.images import MAX_IMAGES
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.vllm.compat import FOR_IMAGES, QUANTIZATION, config_overrides

_BLACKWELL = 10, 0


def vllm_config(config: EngineConfig, max_running: int) -> Any:
    arguments = _arguments(config, max_running) | config.settings.engine_args
    try:
        return EngineArgs(**arguments).create_engine_config()
    except (TypeError, ValueError) as error:
        cause = " ".join(str(error).splitlines()[:3]) or first_line(error)
        raise PacelineError(f"it refuses its settings: {cause}") from None


def _arguments(config: EngineConfig, max_running: int) -> dict[str, Any]:
    settings, spec = config.settings, config.spec
    arguments = {
        "model": str(spec.folder),
        "hf_overrides": config_overrides(spec),
        "load_format": "dummy",
        "trust_remote_code": bool(spec.code_source),
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "dtype": spec.dtype,
        "quantization": QUANTIZATION[settings.quantization],
        # Unlike the learner, it would round each product of a hybrid's convolution, and most
        # hybrids' recurrent state at every token.
        "mamba_cache_dtype": "float32",
        "mamba_ssm_cache_dtype": "float32",
        "max_model_len": spec.max_length,
        "max_num_seqs": max_running,
        "max_num_batched_tokens": settings.max_batch_tokens or max(8192, max_running),
        "enable_return_routed_experts": config.reports_experts,
        "logprobs_mode": "processed_logprobs",  # The raw ones ignore the temperature.
        "gpu_memory_utilization": 0.01,  # Only a check of free memory: `core.py` sizes the cache.
        "tensor_parallel_size": settings.tensor_parallel,
        "pipeline_parallel_size": settings.pipeline_parallel,
        # Every rank has a core of its own, so ranks on other nodes need nothing more.
        "distributed_executor_backend": "external_launcher" if settings.ranks > 1 else "uni",
    }
    if spec.vision:  # Its own processor only sizes its buffers: images come ready for the tower.
        arguments |= FOR_IMAGES | {
            "skip_tokenizer_init": False,
            "limit_mm_per_prompt": {"image": MAX_IMAGES, "video": 0},
            "mm_processor_cache_gb": 0,
            "skip_mm_profiling": True,
        }
    elif spec.config.get_text_config() is not spec.config:
        arguments["language_model_only"] = True  # Paceline gives this family text alone.
    if config.device.type != "cuda":
        return arguments | {"enforce_eager": True, "block_size": 32}
    if settings.nodes > 1 or settings.ranks > torch.cuda.device_count():
        # vLLM's own all-reduces are for distinct GPUs of one machine. NCCL does the rest.
        arguments["disable_custom_all_reduce"] = True
        os.environ.setdefault("VLLM_ALLREDUCE_USE_SYMM_MEM", "0")
    if config.reports_experts and torch.cuda.get_device_capability() >= _BLACKWELL:
        # Its default there chooses the experts inside one kernel, which reports none of them.
        arguments["moe_backend"] = "deep_gemm" if settings.quantization == "mxfp8" else "triton"
    return arguments | {
        # Decodes as fast as full compilation, and starts a minute sooner.
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "gdn_prefill_backend": "triton",  # The default on Hopper first builds FlashInfer's.
        "enable_sleep_mode": settings.time_shared,
    }
