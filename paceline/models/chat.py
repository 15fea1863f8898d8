"""Turns a prompt, as text or as messages, into token ids."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from paceline.errors import PacelineError
from paceline.images import Image, ImageError, Message, is_inline, separate
from paceline.models.spec import ModelSpec
from paceline.models.template import TemplateKwargs

MAX_CHARACTERS_A_TOKEN = 32
"""Longer text is refused without being tokenised."""
REASONING_FIELDS = "reasoning_content", "reasoning", "reasoning_text", "thinking", "thought"
"""The names that clients and templates have for the thinking of an earlier reply."""

Tools = list[dict[str, Any]] | None


class ToolsError(PacelineError):
    """The model cannot be offered tools."""


def encode(
    tokenizer: Any,
    prompt: str | list[Message],
    chat: bool | None = None,
    system: str | None = None,
    tools: Tools = None,
    kwargs: TemplateKwargs | None = None,
) -> list[int]:
    """Tokenises a prompt. Text becomes a user message if `chat`, or by default with a template."""
    if tools and not tokenizer.chat_template:
        raise ToolsError("this model has no chat template, which would show tools to it")
    if isinstance(prompt, str):
        if not (chat or (chat is None and tokenizer.chat_template)):
            if tools:
                raise ToolsError("only a chat can show tools, and this prompt is read as raw text")
            has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            return tokenizer.encode(prompt, add_special_tokens=not has_bos)
        prompt = [{"role": "user", "content": prompt}]
    if system and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    # The template writes the BOS itself.
    return tokenizer.encode(render(tokenizer, prompt, tools, kwargs), add_special_tokens=False)


def encode_with_images(
    spec: ModelSpec,
    prompt: str | list[Message],
    beside: Iterable[Any] = (),
    chat: bool | None = None,
    system: str | None = None,
    *,
    tools: Tools = None,
    kwargs: TemplateKwargs | None = None,
    opens_paths: bool = True,
) -> tuple[list[int], tuple[Image, ...]]:
    """Returns a prompt's tokens and images. `beside` are images that it does not hold itself."""
    kwargs = {**spec.chat_template_kwargs, **(kwargs or {})}
    messages, sources = separate(prompt, beside)
    if not sources:
        return encode(spec.tokenizer, prompt, chat, system, tools, kwargs), ()
    if not spec.vision:
        raise ImageError(spec.why_no_images)
    if not (opens_paths or all(map(is_inline, sources))):
        raise ImageError("an image must be a data URL here")
    images = tuple(map(spec.vision.open, sources))
    is_raw = chat is False and isinstance(prompt, str)  # It then has the image tokens already.
    tokens = encode(spec.tokenizer, prompt if is_raw else messages, chat, system, tools, kwargs)
    return spec.vision.expand(tokens, images), images


def render(
    tokenizer: Any,
    messages: list[Message],
    tools: Tools = None,
    kwargs: TemplateKwargs | None = None,
) -> str:
    """Returns the text of a chat. A last assistant message is one to be continued."""
    resumes = messages[-1]["role"] == "assistant"
    apply = functools.partial(
        tokenizer.apply_chat_template,
        [_with_reasoning(message, str(tokenizer.chat_template)) for message in messages],
        tokenize=False,
        add_generation_prompt=not resumes,
        continue_final_message=resumes,
        **(kwargs or {}),
    )
    text = apply(tools=tools or None)
    if tools:
        try:
            without_tools = apply(tools=None)
        except Exception:  # A template that needs tools does read them.
            return text
        if text == without_tools:
            raise ToolsError("this model's chat template does not show tools to it")
    return text


def reasoning_of(message: Message) -> str:
    return next(filter(None, map(message.get, REASONING_FIELDS)), "")


def _with_reasoning(message: Message, template: str) -> Message:
    """Returns a message whose reasoning is under a name that the template reads."""
    given = [name for name in REASONING_FIELDS if message.get(name)]
    read = reasoning_fields_in(template) if given else []
    if not read or set(given) & set(read):
        return message
    return message | {read[0]: message[given[0]]}


@functools.lru_cache(maxsize=8)
def reasoning_fields_in(template: str) -> list[str]:
    lookup = r"""\.{0}\b|(?:\[|get\()\s*\\?['"]{0}\\?['"]"""
    return [name for name in REASONING_FIELDS if re.search(lookup.format(name), template)]
