"""An engine decodes. It is synchronous and lives on one thread, which `EngineRunner` owns."""

import functools
import random
from dataclasses import dataclass, field
from typing import Protocol

import torch

from paceline.config.rollout import RolloutConfig
from paceline.images import Image
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights
from paceline.types import Ids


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
    experts: bytearray = field(default_factory=bytearray)
    """uint8 [tokens read, layers, experts a token], if the engine reports them."""
    finish_reason: str = ""

    @functools.cached_property
    def rng(self) -> random.Random:
        return random.Random(self.seed)

    def append(self, token: int, logprob: float) -> bool:
        """Returns whether the sample is now finished. Other threads may read what has a logprob,
        so `kept` and `alternatives` come first."""
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.request.sampled += 1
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
    images: tuple[Image, ...] = ()
    """The prompt has a token for each of their cells."""

    def __post_init__(self) -> None:
        self.samples = [Sample(self, seed) for seed in self.seeds]
        self.sampled = 0
        """Tokens so far, over its samples."""


class Engine(Protocol):
    max_running: int

    def add(self, request: Request) -> None: ...

    def cancel(self, request: Request) -> None: ...

    def step(self) -> list[Sample]:
        """Decodes a little. Returns the samples that finished."""

    def drain(self) -> list[Sample]:
        """Collects steps still under way, so that every later token is from after this call."""

    def load(self, weights: Weights) -> None:
        """Replaces all weights in place. Running samples continue; later ones reuse no prefix."""

    def sleep(self) -> None:
        """Frees the GPU. Nothing may be running, and the next call must be `wake`."""

    def wake(self) -> None:
        """Has the weights back."""


@dataclass(frozen=True)
class EngineConfig:
    """What an engine is built from."""

    settings: RolloutConfig
    spec: ModelSpec
    device: torch.device
    shares_gpu: bool = False
    """Other processes use the same GPU at the same time."""
    reports_experts: bool = False
    rendezvous: str | None = None
    """Where the other nodes of a replica join this one."""
    on_loopback: bool = True
