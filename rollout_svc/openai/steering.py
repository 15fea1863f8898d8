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
    prompt, params, rules, tokenizer = job.prompt, job.params, job.rules, generator.spec.tokenizer
    parser = ReplyParser(replace(rules, open_tag="") if rules.forced else rules)
    if text := rules.forced:
        thinking, held, thought = _Thinking(rules.open_tag), Output(), list[int]()
        pieces = generator.stream(prompt, params, job.images, thinking.ends_with)
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                held.extend(piece)
                if thinking.tag:  # Without it, what was sampled is thrown away.
                    thought += held.tokens
                    if thinking.is_closed:
                        break
                    yield held
                    held = Output()
        if thinking.tag:
            if not thinking.is_closed:
                return
            text = space_before_call(tokenizer, str(tokenizer.chat_template)) + text
        forced = tokenizer.encode(text, add_special_tokens=False)
        left = generator.max_tokens(prompt, params) - len(thought)
        prompt = prompt + thought + forced
        left = min(left, generator.spec.max_length - len(prompt))
        if thinking.tag:
            yield replace(held, finish_reason=None if left > 0 else "length")
            if left <= 0:
                return
        yield Output(text, forced=forced)
        parser.add(text)
        seed = None if params.seed is None else derived_seed(params.seed, 0)
        params = replace(params, max_tokens=left, seed=seed)
    until = parser.ends_a_call if rules.takes_one_call else None
    async with contextlib.aclosing(generator.stream(prompt, params, job.images, until)) as pieces:
        async for piece in pieces:
            yield piece


class _Thinking:
    """Follows a reply until its thinking closes, or until it is plain that it has none."""

    def __init__(self, open_tag: str) -> None:
        self.tag, self.is_closed, self._recent = open_tag, False, ""

    def ends_with(self, text: str) -> bool:
        self._recent = self._recent[-_WINDOW:] + text
        start = self._recent.lstrip()
        self.tag = self.tag or next(filter(start.startswith, THINKING_TAGS), "")
        if not self.tag:
            return len(self._recent) > _WINDOW or not any(
                t.startswith(start) for t in THINKING_TAGS
            )
        self.is_closed = CLOSING_TAGS[self.tag] in self._recent
        return self.is_closed
