"""The `Engine` protocol, and the requests and outputs that cross it."""

import functools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from paceline.config.rollout import RolloutConfig
from paceline.errors import PacelineError
from paceline.images import Image
from paceline.models.lora.layout import AdapterLayout
from paceline.models.spec import ModelSpec
from paceline.models.weights import Weights
from paceline.types import Ids
from rollout_svc.engines.sampling_params import SamplingParams

TopLogprobs = list[tuple[int, float]]


class UnsupportedModelError(PacelineError):
    """An engine failed to start with this model, and has freed what it took for another."""


@dataclass(eq=False)
class Sample:
    """A completion in progress. Engines may read it, and only their caller writes to it."""

    request: "Request"
    seed: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The runner fills these in at each refit, and when the sample finishes."""
    top_k_ids: list[Ids] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    experts: bytearray = field(default_factory=bytearray)
    """The routed experts, if reported, are ids [input tokens, layers, experts a token]."""
    finish_reason: str = ""

    @functools.cached_property
    def rng(self) -> random.Random:
        return random.Random(self.seed)

    def stop_at(self, length: int) -> None:
        """Ends the completion with its first `length` tokens, and drops all about later ones."""
        inputs = len(self.request.prompt) - 1
        del self.experts[len(self.experts) // (inputs + len(self.tokens)) * (inputs + length) :]
        for values in self.tokens, self.logprobs, self.top_k_ids, self.top_logprobs:
            del values[length:]
        self.finish_reason = "stop"


@dataclass(eq=False)
class Request:
    """One prompt, to be sampled once for each seed."""

    prompt: list[int]
    seeds: list[int]
    params: SamplingParams
    """Its `max_tokens` is set, and greedy is temperature 0. Engines ignore `seed` and `stop`."""
    stop_ids: frozenset[int] = frozenset()
    returns_top_k_ids: bool = False
    """Whether to report the ids that each token was sampled from. It needs `top_k` as a bound."""
    images: Sequence[Image] = ()
    """The prompt already holds their placeholder tokens."""

    def __post_init__(self) -> None:
        self.samples = [Sample(self, seed) for seed in self.seeds]

    @property
    def num_tokens(self) -> int:
        return sum(len(sample.tokens) for sample in self.samples)

    @property
    def is_finished(self) -> bool:
        return all(sample.finish_reason for sample in self.samples)

    def finish_reason(self, token: int, length: int) -> str:
        """Returns why a completion of `length` tokens ends with `token`, or "" if it goes on."""
        if token in self.stop_ids:
            return "stop"
        return "length" if length == self.params.max_tokens else ""


@dataclass
class StepOutput:
    """The new tokens of any number of decode steps, with one row for each sample that got some."""

    samples: list[Sample] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)
    logprobs: list[list[float]] = field(default_factory=list)
    num_steps: int = 1
    finish_reasons: dict[Sample, str] = field(default_factory=dict)
    """This and the fields below hold only the samples that they apply to."""
    top_k_ids: dict[Sample, list[Ids]] = field(default_factory=dict)
    top_logprobs: dict[Sample, list[TopLogprobs]] = field(default_factory=dict)
    experts: dict[Sample, bytes] = field(default_factory=dict)

    def extend_samples(self) -> None:
        """Adds this to the samples. Logprobs follow a token's other data, as streams go by them."""
        for sample, ids in self.top_k_ids.items():
            sample.top_k_ids += ids
        for sample, top in self.top_logprobs.items():
            sample.top_logprobs += top
        for sample, experts in self.experts.items():
            sample.experts += experts
        for sample, tokens, logprobs in zip(self.samples, self.tokens, self.logprobs, strict=True):
            sample.tokens += tokens
            sample.logprobs += logprobs
        for sample, reason in self.finish_reasons.items():
            sample.finish_reason = reason


class Engine(Protocol):
    """Decodes on one thread. Its caller adds each output to the samples before it asks for more."""

    max_running: int

    def add(self, request: Request) -> None: ...

    def cancel(self, samples: list[Sample]) -> None:
        """Drops samples of one request, which no later output may mention."""

    def step(self) -> StepOutput:
        """Decodes one step or a burst, and returns what is ready. More may still be in flight."""

    def drain(self) -> Iterable[StepOutput]:
        """Yields the steps still in flight, so that every later token is sampled after them."""

    def update_weights(self, weights: Weights) -> None:
        """Replaces all weights in place. Running samples continue; later ones reuse no prefix.

        With adapters, `weights` are all the frozen weights or all the adapters. None is merged.
        """

    def sleep(self) -> None:
        """Frees the GPU. Nothing may be running, and the next call must be `wake`."""

    def wake(self) -> None:
        """Restores the weights to the GPU after `sleep`."""


@dataclass(frozen=True)
class EngineConfig:
    """Everything that an engine is built from."""

    settings: RolloutConfig
    spec: ModelSpec
    device: torch.device
    shares_gpu: bool = False
    """Other processes use the same GPU at the same time."""
    reports_experts: bool = False
    rendezvous: str | None = None
    """The other nodes of a replica join this one at this address."""
    on_loopback: bool = True
    adapters: AdapterLayout | None = None
    deterministic: bool = False
    """A request's logprobs must not depend, even in their last bit, on what ran before it."""
