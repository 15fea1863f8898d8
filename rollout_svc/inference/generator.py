"""Streams one completion out of a running engine."""

import asyncio
import contextlib
import functools
import random
from collections.abc import AsyncGenerator, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from paceline.config.base import refuse_if
from paceline.config.schema import MAX_TEMPERATURE, MIN_TEMPERATURE
from paceline.errors import PacelineError
from paceline.images import Image
from paceline.models.spec import ModelSpec
from paceline.types import Ids, Version
from rollout_svc.engines.base import Request, Sample
from rollout_svc.engines.runner import EngineRunner
from rollout_svc.inference.text import Detokenizer, StopChecker

MAX_STOPS, MAX_STOP_LENGTH, MAX_TOP_LOGPROBS = 16, 256, 20


class TooLongError(PacelineError):
    """The prompt and its completion cannot fit into the model's context."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    """Default: all the room after the prompt."""
    temperature: float = 1.0
    """Below 0.01, the likeliest token is taken."""
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: Sequence[str] = ()
    """The text ends before the first of these."""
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


@dataclass
class Output:
    """A completion, or the next piece of one. The lists have one item a token."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    kept: list[Ids] = field(default_factory=list, repr=False)
    experts: bytearray = field(default_factory=bytearray, repr=False)
    finish_reason: str | None = None
    """`stop` or `length`, on the last piece."""

    def extend(self, piece: "Output") -> None:
        for name, value in vars(piece).items():
            setattr(self, name, value if name == "finish_reason" else getattr(self, name) + value)


@dataclass(frozen=True)
class Generator:
    runner: EngineRunner
    spec: ModelSpec
    stop_ids: Collection[int]
    oldest: Version | None = None
    """Set for rollouts, which also get the ids that top-k kept."""

    def room(self, prompt: Sequence[int], sampling: Sampling) -> int:
        """How many tokens to sample at most. Raises if the prompt could never run."""
        limit, wanted = self.spec.max_length, sampling.max_tokens
        if len(prompt) + (wanted or 1) > limit:
            raise TooLongError(
                f"the prompt has {len(prompt)} tokens and the completion may have {wanted or 1}, "
                f"but the context holds {limit}"
            )
        if not prompt or min(prompt) < 0 or max(prompt) >= self.spec.vocab_size:
            raise PacelineError("the prompt must hold tokens of this model, and at least one")
        return wanted or limit - len(prompt)

    async def stream(
        self, prompt: list[int], sampling: Sampling, images: tuple[Image, ...] = ()
    ) -> AsyncGenerator[Output, None]:
        """Closing the stream cancels the sampling."""
        request = Request(
            prompt=prompt,
            seeds=[random.getrandbits(63) if sampling.seed is None else sampling.seed % (1 << 64)],
            max_new_tokens=self.room(prompt, sampling),
            temperature=sampling.temperature * (sampling.temperature >= MIN_TEMPERATURE),
            stop_ids=frozenset(self.stop_ids),
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            wants_kept=bool(self.oldest and sampling.top_k),
            alternatives=sampling.top_logprobs,
            images=images,
        )
        if images:  # A broken one must fail here, and not on the engine's thread.
            await asyncio.to_thread(lambda: [image.rgb for image in images])
        (sample,), moved, seen = request.samples, asyncio.Event(), 0
        text = Detokenizer(self.spec.tokenizer, prompt, self.stop_ids)
        stop_checker = StopChecker(sampling.stop)
        wake = functools.partial(_wake, asyncio.get_running_loop(), moved)
        future = self.runner.submit(request, self.oldest, wake)
        future.add_done_callback(wake)
        try:
            while True:
                await moved.wait()
                moved.clear()
                if future.done():
                    future.result()
                if (piece := self._piece(sample, seen, text, stop_checker)).tokens:
                    yield piece
                if piece.finish_reason:
                    return
                seen += len(piece.tokens)
        finally:
            future.cancel()

    def _piece(
        self, sample: Sample, start: int, text: Detokenizer, stop_checker: StopChecker
    ) -> Output:
        """The tokens from `start` on, up to the one that completes a stop string."""
        passed, end, reason = "", start, None
        for token in sample.tokens[start : len(sample.logprobs)]:
            end += 1
            is_stop, is_full = token in self.stop_ids, end == sample.request.max_new_tokens
            passed += stop_checker.add(text.add(token, is_stop or is_full), is_stop or is_full)
            if (
                reason := "stop"
                if is_stop or stop_checker.is_cut
                else "length"
                if is_full
                else None
            ):
                break
        return Output(
            text=passed,
            tokens=sample.tokens[start:end],
            logprobs=sample.logprobs[start:end],
            top_logprobs=sample.alternatives[start:end],
            versions=self.runner.versions(sample, start, end) if end > start else [],
            kept=sample.kept[start:end],
            finish_reason=reason,
        )


def derived_seed(seed: int, index: int) -> int:
    return int(np.random.SeedSequence([seed % (1 << 64), index]).generate_state(1, np.uint64)[0])


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event, *_: object) -> None:
    with contextlib.suppress(RuntimeError):  # A closed loop must not take the engine along.
        loop.call_soon_threadsafe(event.set)
