"""Verifies at start-up that refits reach vLLM, and that it then computes what Transformers does."""

import contextlib
import logging
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.errors import PacelineError
from rollout_svc.engines.base import Engine, EngineConfig, Request, Sample
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.engines.vllm.adapters import Adapters
from rollout_svc.engines.vllm.loader import Loader
from rollout_svc.engines.vllm.reference import Reference

log = logging.getLogger(__name__)

Fingerprints = dict[str, bytes]

_SEQUENCES, _PROMPT_TOKENS, _NEW_TOKENS, _TOP_LOGPROBS = 4, 24, 8, 16
_MAX_STEPS = 10_000
_BFLOAT16_ERROR, _FP8_ERROR = 2**-7, 2**-4
"""The relative error in each weight that stands for all of an engine's rounding."""
_MARGIN = 3
"""How many times further from the reference vLLM may be than that error takes it."""


def verify(engine: Engine, loader: Loader, adapters: Adapters | None, config: EngineConfig) -> None:
    """Refits the engine with made-up weights, and leaves `loader` on the fastest way that is right.

    Raises if there is none. Every rank of a replica runs this, and makes the same calls.
    """
    reference = Reference(config.spec, config.device, config.adapters)
    dummies = _fingerprints(loader.model)
    # Ranks hold different layers, and one that went its own way would leave the others waiting.
    may_be_in_place = all(_of_all_ranks(_is_reload_needless(loader, reference, config), config))
    for version, in_place in enumerate([True, False] if may_be_in_place else [False], 1):
        loader.in_place, before = in_place, _fingerprints(loader.model)
        engine.update_weights(reference.weights(version))
        if adapters:
            engine.update_weights(reference.adapters(version))
        unreached = _unreached(loader.model, before, dummies, config)
        mismatch = _mismatch(engine, reference, version, config)
        unadapted = _unadapted(adapters, config) if adapters else ""
        if not (fault := max(_of_all_ranks(unreached or unadapted or mismatch, config))):
            log.info("vLLM takes refits %s", "in place" if in_place else "through its reload")
            return
    raise PacelineError(fault)


def _of_all_ranks(own: Any, config: EngineConfig) -> list[Any]:
    from vllm.distributed import get_world_group

    found = [own] * config.settings.ranks
    if len(found) > 1:
        dist.all_gather_object(found, own, get_world_group().cpu_group)
    return found


def _is_reload_needless(loader: Loader, reference: Reference, config: EngineConfig) -> bool:
    """Returns whether loading in place leaves the same tensors as vLLM's reload does."""
    loaded_in_place = None
    if config.settings.quantization == "none":
        loader.in_place = True
        with contextlib.suppress(Exception):  # A kernel's layout may not even have the same shape.
            loader.load(reference.weights(0))
            loaded_in_place = _fingerprints(loader.model)
    loader.in_place = False
    loader.load(reference.weights(0))
    return loaded_in_place == _fingerprints(loader.model)


def _fingerprints(model: Any) -> Fingerprints:
    """Returns some bytes of each tensor that a module holds, be it a parameter or derived."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    for prefix, module in model.named_modules():
        tensors |= {f"{prefix}.{n}": t for n, t in vars(module).items() if isinstance(t, Tensor)}
    return {name: _fingerprint(t) for name, t in tensors.items() if t.numel() and not t.is_meta}


def _fingerprint(tensor: Tensor) -> bytes:
    some = tensor.detach()[tuple(slice(0, size, size // 8 + 1) for size in tensor.shape)]
    copied = torch.empty(some.shape, dtype=some.dtype, device="cpu").copy_(some)
    return copied.flatten().view(torch.uint8).numpy().tobytes()


def _unreached(
    model: Any, before: Fingerprints, dummies: Fingerprints, config: EngineConfig
) -> str:
    """Names a parameter that a refit of every weight left as it was. No tolerance can hide one."""
    now = _fingerprints(model)
    for name, parameter in model.named_parameters():
        # A bias that ranks would add twice is zero on all but one. Quantising makes its own scales.
        is_weight = parameter.is_floating_point() and not name.endswith("_scale")
        if not is_weight or not any(now.get(name, b"")) or now[name] != before.get(name):
            continue
        acts_on_text = not config.spec.vision or "language_model" in name
        if parameter.ndim != 1 or now[name] != dummies[name] or not acts_on_text:
            return f"a refit does not reach its {name}"
        # vLLM has some norms that it never uses. If it uses this one, the logprobs will show it.
        parameter.data.copy_(torch.linspace(-30, 30, len(parameter)))
        dummies[name] = _fingerprint(parameter)
    return ""


def _unadapted(adapters: Adapters, config: EngineConfig) -> str:
    """Names a layer whose adapter has not acted in the completions that were sampled so far."""
    assert config.adapters
    placed = set().union(*_of_all_ranks(adapters.placed, config))
    lost = {target.layer for target in config.adapters.targets} - placed
    # Text alone does not reach a vision tower.
    lost |= {one for one in adapters.uncalled if not config.spec.vision or "language_model" in one}
    return f"it cannot apply an adapter to {min(lost)}" if lost else ""


def _mismatch(engine: Engine, reference: Reference, version: int, config: EngineConfig) -> str:
    """Says how vLLM's prefill and decode steps differ from the reference by more than rounding."""
    samples = _sample(engine, config)
    tokens = torch.tensor([[*sample.request.prompt, *sample.tokens[:-1]] for sample in samples])
    top = torch.tensor([sample.top_logprobs for sample in samples], dtype=torch.float64)
    ids, found = top[..., 0].long(), top[..., 1]
    cache_dtype = str(config.settings.engine_args.get("kv_cache_dtype"))
    is_fp8 = config.settings.quantization != "none" or "fp8" in cache_dtype

    def run(error: float) -> tuple[Tensor, Any]:
        logprobs = reference.logprobs(version, tokens, ids.shape[1], error).gather(2, ids)
        return logprobs, reference.routers.chosen().cpu() if config.reports_experts else None

    (expected, experts), (rounded, rounded_experts) = map(
        run, (0, _FP8_ERROR if is_fp8 else _BFLOAT16_ERROR)
    )
    # A token that goes to another expert by a near-tie is far off. The median passes over it.
    gap, noise = (found - expected).abs().mean(2).median(), (rounded - expected).abs().mean()
    log.debug("vLLM's logprobs are %.2g from Transformers', and rounding explains %.2g", gap, noise)
    if not gap <= _MARGIN * noise:
        return f"its logprobs are {gap:.2g} from Transformers', where rounding explains {noise:.2g}"
    if config.reports_experts:
        reported, dims = b"".join(sample.experts for sample in samples), config.spec.dims
        own, *others = (
            np.frombuffer(one, f"<u{dims.expert_id_bytes}").reshape(-1, dims.num_experts_per_tok)
            for one in (experts.numpy().tobytes(), rounded_experts.numpy().tobytes(), reported)
        )
        by_rounding, by_vllm = ((own[..., None] != o[:, None]).all(2).mean() for o in others)
        if by_vllm > _MARGIN * by_rounding + 0.02:
            return "it does not report the experts that it uses, which trainer.router_replay needs"
    return ""


def _sample(engine: Engine, config: EngineConfig) -> list[Sample]:
    spec, generator = config.spec, torch.Generator().manual_seed(0)
    shape = _SEQUENCES, min(_PROMPT_TOKENS, spec.max_length // 2)
    prompts = torch.randint(spec.vocab_size, shape, generator=generator).tolist()
    length = min(_NEW_TOKENS, spec.max_length // 2)
    params = SamplingParams(length, 1.0, top_logprobs=min(_TOP_LOGPROBS, spec.vocab_size))
    requests = [Request(prompt, [seed], params) for seed, prompt in enumerate(prompts)]
    for request in requests:
        engine.add(request)
    for _ in range(_MAX_STEPS):
        engine.step().extend_samples()
        if all(request.is_finished for request in requests):
            list(engine.drain())
            return [request.samples[0] for request in requests]
    raise PacelineError("it does not finish a few short completions")
