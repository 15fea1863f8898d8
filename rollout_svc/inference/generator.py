"""Streams one completion out of a running engine."""

import asyncio
import contextlib
import functools
import operator
import random
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from paceline.config.sampling import MIN_TEMPERATURE
from paceline.errors import PacelineError
from paceline.images import Image
from paceline.models.spec import ModelSpec
from paceline.types import Ids, Version
from rollout_svc.engines.base import Request, Sample, TopLogprobs
from rollout_svc.engines.runner import EngineRunner
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.inference.text import Detokenizer, StopChecker


class TooLongError(PacelineError):
    """The prompt and its completion cannot fit into the model's context."""


@dataclass
class Output:
    """A completion, or the next piece of one. The lists have one item a token."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top_k_ids: list[Ids] = field(default_factory=list, repr=False)
    experts: bytearray = field(default_factory=bytearray, repr=False)
    finish_reason: str | None = None
    """The last piece has `stop` or `length` here."""
    forced: list[int] = field(default_factory=list, repr=False)
    """These tokens were put into the reply for the model to read. It did not sample them."""

    def extend(self, piece: "Output") -> None:
        for name, value in vars(piece).items():
            is_joined = name != "finish_reason"
            setattr(self, name, operator.iadd(getattr(self, name), value) if is_joined else value)


@dataclass(frozen=True)
class Generator:
    """Turns an engine's tokens into streams of text."""

    runner: EngineRunner
    spec: ModelSpec
    stop_ids: Collection[int]
    oldest: Version | None = None
    """Only rollouts set the oldest version that they accept. They also get the top-k ids."""

    def max_tokens(self, prompt: Sequence[int], params: SamplingParams) -> int:
        """Returns how many tokens to sample at most. Raises if the prompt could never run."""
        limit, wanted = self.spec.max_length, params.max_tokens
        if len(prompt) + (wanted or 1) > limit:
            raise TooLongError(
                f"the prompt has {len(prompt)} tokens and the completion may have {wanted or 1}, "
                f"but the context holds {limit}"
            )
        if not prompt or min(prompt) < 0 or max(prompt) >= self.spec.vocab_size:
            raise PacelineError("the prompt must hold tokens of this model, and at least one")
        return wanted or limit - len(prompt)

    async def stream(
        self,
        prompt: list[int],
        params: SamplingParams,
        images: tuple[Image, ...] = (),
        until: Callable[[str], bool] | None = None,
    ) -> AsyncGenerator[Output, None]:
        """Yields a completion's pieces as they come. Closing the stream cancels the sampling.

        `until` gets each token's text, and returns whether that token is to be the last.
        """
        seed = random.getrandbits(63) if params.seed is None else params.seed % (1 << 64)
        temperature = params.temperature if params.temperature >= MIN_TEMPERATURE else 0.0
        limit = self.max_tokens(prompt, params)
        resolved = replace(params, max_tokens=limit, temperature=temperature, seed=None, stop=())
        stop_ids, returns_top_k_ids = frozenset(self.stop_ids), bool(self.oldest and params.top_k)
        request = Request(prompt, [seed], resolved, stop_ids, returns_top_k_ids, images)
        if images:  # A broken one must fail here, and not on the engine's thread.
            await asyncio.to_thread(lambda: [image.rgb for image in images])
        has_news, seen = asyncio.Event(), 0
        text = Detokenizer(self.spec.tokenizer, prompt, self.stop_ids)
        stop_checker = StopChecker(params.stop, until)
        wake = functools.partial(_wake, asyncio.get_running_loop(), has_news)
        future = self.runner.submit(request, self.oldest, wake)
        future.add_done_callback(wake)
        try:
            while True:
                await has_news.wait()
                has_news.clear()
                if future.done():
                    future.result()
                piece = self._piece(request.samples[0], seen, text, stop_checker)
                if piece.tokens:
                    yield piece
                if piece.finish_reason:
                    return
                seen += len(piece.tokens)
        finally:
            future.cancel()

    def _piece(
        self, sample: Sample, start: int, text: Detokenizer, stop_checker: StopChecker
    ) -> Output:
        """Returns the tokens from `start` on, up to the one that completes a stop string."""
        passed, end, reason = "", start, None
        for token in sample.tokens[start : len(sample.logprobs)]:
            end += 1
            reason = sample.request.finish_reason(token, end) or None
            is_last = reason is not None
            passed += stop_checker.add(text.add(token, is_last), is_last)
            if stop_checker.is_cut:
                reason = "stop"
            if reason:
                break
        return Output(
            text=passed,
            tokens=sample.tokens[start:end],
            logprobs=sample.logprobs[start:end],
            top_logprobs=sample.top_logprobs[start:end],
            versions=self.runner.versions(sample, start, end) if end > start else [],
            top_k_ids=sample.top_k_ids[start:end],
            finish_reason=reason,
        )


async def collect(pieces: AsyncGenerator[Output, None]) -> Output:
    """Returns the whole completion of a stream."""
    output = Output()
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            output.extend(piece)
    return output


def derived_seed(seed: int, index: int) -> int:
    return int(np.random.SeedSequence([seed % (1 << 64), index]).generate_state(1, np.uint64)[0])


def _wake(loop: asyncio.AbstractEventLoop, event: asyncio.Event, *_: object) -> None:
    with contextlib.suppress(RuntimeError):  # A closed loop must not take the engine along.
        loop.call_soon_threadsafe(event.set)
