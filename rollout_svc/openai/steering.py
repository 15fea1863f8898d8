"""Makes a model call a tool, or stop at its first call, without changing how tokens are drawn.

The opening of a forced call is added to the prompt, so each token is either read or freely sampled.
"""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace

from paceline.images import Image
from paceline.thinking import THINKING_TAGS
from rollout_svc.engines.sampling_params import SamplingParams
from rollout_svc.inference.generator import Generator, Output, derived_seed
from rollout_svc.openai.parsing.detect import space_before_call
from rollout_svc.openai.parsing.reasoning import CLOSING_TAGS
from rollout_svc.openai.parsing.reply import ReplyParser, ReplyRules

_WINDOW = 64  # Characters. Every thinking tag is shorter.


@dataclass(frozen=True)
class Job:
    """One prompt of a request, with all that its completion needs."""

    prompt: list[int]
    params: SamplingParams
    images: tuple[Image, ...] = ()
    rules: ReplyRules = field(default_factory=ReplyRules)
    text: str = ""
    """This is a chat's prompt as its template wrote it."""
    unexpanded: list[int] = field(default_factory=list)
    """This is the prompt with one token for each image."""


async def steered(generator: Generator, job: Job) -> AsyncGenerator[Output, None]:
    """Yields a completion's pieces. Forced text is a piece of its own, with no sampled token."""
    prompt, params, parser = job.prompt, job.params, ReplyParser(job.rules)
    if job.rules.forced:
        begun = Output()
        async with contextlib.aclosing(_up_to_the_call(generator, job)) as pieces:
            async for piece in pieces:
                begun.extend(piece)
                yield piece
        if begun.finish_reason:
            return
        parser.add(begun.text)
        prompt = prompt + begun.tokens + begun.forced
        room = _room(generator, job, len(begun.tokens), len(begun.forced))
        seed = None if params.seed is None else derived_seed(params.seed, 0)
        params = replace(params, max_tokens=room, seed=seed)
    until = parser.ends_a_call if job.rules.takes_one_call else None
    async with contextlib.aclosing(generator.stream(prompt, params, job.images, until)) as pieces:
        async for piece in pieces:
            yield piece


async def _up_to_the_call(generator: Generator, job: Job) -> AsyncGenerator[Output, None]:
    """Yields the model's thinking, and then the forced text unless the reply has ended."""
    thinking, held, sampled = _Thinking(job.rules.open_tag), Output(), 0
    pieces = generator.stream(job.prompt, job.params, job.images, thinking.ends_with)
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            held.extend(piece)
            sampled += len(piece.tokens)
            if thinking.tag and not thinking.is_closed:
                yield held
                held = Output()
    if thinking.tag and not thinking.is_closed:
        return
    tokenizer, text = generator.spec.tokenizer, job.rules.forced
    if thinking.tag:
        text = space_before_call(tokenizer, str(tokenizer.chat_template)) + text
    forced = tokenizer.encode(text, add_special_tokens=False)
    if thinking.tag:  # Otherwise the token that showed there is no thinking is thrown away.
        if _room(generator, job, sampled, len(forced)) < 1:
            yield replace(held, finish_reason="length")
            return
        yield replace(held, finish_reason=None)
    yield Output(text, forced=forced)


def _room(generator: Generator, job: Job, sampled: int, forced: int) -> int:
    """Returns how many more tokens may be sampled."""
    in_context = generator.spec.max_length - len(job.prompt) - forced
    return min(generator.max_tokens(job.prompt, job.params), in_context) - sampled


class _Thinking:
    """Follows a reply until its thinking closes, or until it is plain that it has none."""

    def __init__(self, open_tag: str) -> None:
        self.tag, self.is_closed, self._recent = open_tag, False, ""

    def ends_with(self, text: str) -> bool:
        self._recent = self._recent[-_WINDOW:] + text
        start = self._recent.lstrip()
        self.tag = self.tag or next(filter(start.startswith, THINKING_TAGS), "")
        if not self.tag:
            may_open = any(tag.startswith(start) for tag in THINKING_TAGS)
            return not may_open or len(self._recent) > _WINDOW
        self.is_closed = CLOSING_TAGS[self.tag] in self._recent
        return self.is_closed
