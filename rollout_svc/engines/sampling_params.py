"""The sampling settings that every caller hands to an engine, and the checks of their ranges."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from paceline.config.base import refuse_if
from paceline.config.sampling import (
    MAX_KEPT_IDS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TEMPERATURE,
    MAX_TOP_K,
    MIN_TEMPERATURE,
)
from paceline.errors import PacelineError
from paceline.v1 import rollout_pb2

MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class SamplingParams:
    """Says how to sample a completion. A value out of range raises a PacelineError."""

    max_tokens: int | None = None
    """By default, a completion may take all the room after the prompt."""
    temperature: float = 1.0
    """Below 0.01, sampling is greedy, and the logprobs are those of temperature 1."""
    top_p: float = 1.0
    """Top-p applies within the top k."""
    top_k: int = 0
    """At 0, every token can be sampled."""
    seed: int | None = None
    stop: Sequence[str] = ()
    """The text ends before the first of these strings."""
    top_logprobs: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else self.stop)
        refuse_if({
            "max_tokens must be 1 or more": self.max_tokens is not None and self.max_tokens < 1,
            f"temperature must be from 0 to {MAX_TEMPERATURE:g}":
                not 0 <= self.temperature <= MAX_TEMPERATURE,
            "top_p must be above 0, and 1 at most": not 0 < self.top_p <= 1,
            "top_k cannot be negative": self.top_k < 0,
            f"stop takes up to {MAX_STOPS} strings, of 1 to {MAX_STOP_LENGTH} characters":
                len(self.stop) > MAX_STOPS
                or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop),
            f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}":
                not 0 <= self.top_logprobs <= MAX_TOP_LOGPROBS,
        }, PacelineError)  # fmt: skip

    @classmethod
    def for_rollout(cls, message: rollout_pb2.RolloutRequest) -> Self:
        """Returns a Rollout call's settings. Raises for any that are unfit for training."""
        stop = tuple(message.stop)
        if message.greedy:
            return cls(message.max_new_tokens, temperature=0, stop=stop)
        if not MIN_TEMPERATURE <= message.temperature <= MAX_TEMPERATURE:
            raise ValueError(f"the temperature must be from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}")
        num_top_k_ids = len(message.seeds) * message.max_new_tokens * message.top_k
        if message.top_k > MAX_TOP_K or num_top_k_ids > MAX_KEPT_IDS:
            raise ValueError(f"top_k may be {MAX_TOP_K} at most, and {MAX_KEPT_IDS} over a group")
        top_p = message.top_p or 1
        if not 0 < top_p <= 1 or (top_p < 1 and not message.top_k):
            raise ValueError("top_p must be from 0 to 1, and needs top_k")
        return cls(message.max_new_tokens, message.temperature, top_p, message.top_k, stop=stop)
