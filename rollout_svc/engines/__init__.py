"""An engine decodes. It is synchronous and lives on one thread, which `Runner` owns."""

import logging
from dataclasses import dataclass, field
from typing import Protocol

import torch

from paceline.config import schema
from paceline.models.spec import ModelSpec
from paceline.preflight import is_installed, require_installed
from paceline.types import Ids
from refit.plan import Weights

log = logging.getLogger(__name__)

_KNOWN_TO_VLLM = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(eq=False)
class Sample:
    """A completion in the making. Engines append to it."""

    request: "Request"
    seed: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """Filled in by the runner, at each swap and at the end."""
    kept: list[Ids] = field(default_factory=list)
    """For each token, the ids that it was drawn from, if the request wants them."""
    alternatives: list[list[tuple[int, float]]] = field(default_factory=list)
    """For each token, the likeliest ids and their logprobs, if the request wants some."""
    finish_reason: str = ""

    def append(self, token: int, logprob: float) -> bool:
        """Returns whether the sample is now finished. Other threads may read what has a logprob,
        so `kept` and `alternatives` come first."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.request.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.request.max_new_tokens:
            self.finish_reason = "length"
        return bool(self.finish_reason)


@dataclass(eq=False)
class Request:
    """One prompt, and a sample for each seed."""

    prompt: list[int]
    seeds: list[int]
    max_new_tokens: int
    temperature: float
    """0 is greedy, with logprobs as at 1."""
    stop_ids: frozenset[int]
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    """Applies within the top k."""
    wants_kept: bool = False
    """Needs `top_k`, which bounds the report."""
    alternatives: int = 0

    def __post_init__(self) -> None:
        self.samples = [Sample(self, seed) for seed in self.seeds]


class Engine(Protocol):
    max_running: int

    def add(self, request: Request) -> None: ...

    def cancel(self, request: Request) -> None: ...

    def step(self) -> list[Sample]:
        """Decodes a little. Returns the samples that finished."""

    def settle(self) -> list[Sample]:
        """Collects steps still under way, so that every later token is from after this call."""

    def load(self, weights: Weights) -> None:
        """Replaces all weights in place. Running samples continue; later ones reuse no prefix."""


def make_engine(
    settings: schema.Rollout, spec: ModelSpec, device: torch.device, shared: bool
) -> Engine:
    """Its weights are unset. `shared` says that other processes use the same GPU."""
    name, reason = _choose(settings, spec, device)
    log.info("Engine: %s, as %s", name, reason)
    if name == "vllm":
        require_installed("vllm", "rollout.engine")
        from rollout_svc.engines.vllm import VllmEngine

        return VllmEngine(settings, spec, device, shared)
    from rollout_svc.engines.transformers import TransformersEngine

    return TransformersEngine(settings, spec, device)


def _choose(settings: schema.Rollout, spec: ModelSpec, device: torch.device) -> tuple[str, str]:
    if settings.engine != "auto":
        return settings.engine, "configured"
    if device.type != "cuda":
        return "transformers", "there is no GPU"
    if not is_installed("vllm"):
        return "transformers", "vLLM is not installed"
    if spec.config.model_type not in _KNOWN_TO_VLLM:
        return "transformers", f"refitting {spec.config.model_type} into vLLM is untested"
    return "vllm", "it is installed and there is a GPU"
