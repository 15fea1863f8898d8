"""From a prompt, as text or as messages, to token ids."""

from collections.abc import Iterable
from typing import Any

from paceline.images import Image, ImageError, Message, is_inline, separate
from paceline.models.spec import ModelSpec

MAX_CHARACTERS_A_TOKEN = 32
"""Longer text is refused without being tokenised."""


def encode(
    tokenizer: Any, prompt: str | list[Message], chat: bool | None = None, system: str | None = None
) -> list[int]:
    """Text becomes a user message if `chat` says so, or by default if there is a template."""
    if isinstance(prompt, str):
        if not (chat or (chat is None and tokenizer.chat_template)):
            has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            return tokenizer.encode(prompt, add_special_tokens=not has_bos)
        prompt = [{"role": "user", "content": prompt}]
    if system and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    # The template writes the BOS itself.
    return tokenizer.encode(render(tokenizer, prompt), add_special_tokens=False)


def encode_with_images(
    spec: ModelSpec,
    prompt: str | list[Message],
    beside: Iterable[Any] = (),
    chat: bool | None = None,
    system: str | None = None,
    *,
    opens_paths: bool = True,
) -> tuple[list[int], tuple[Image, ...]]:
    """`beside` are images that the prompt does not hold itself."""
    messages, sources = separate(prompt, beside)
    if not sources:
        return encode(spec.tokenizer, prompt, chat, system), ()
    if not spec.vision:
        raise ImageError(f"a {spec.config.model_type} model takes no images")
    if not (opens_paths or all(map(is_inline, sources))):
        raise ImageError("an image must be a data URL here")
    images = tuple(map(spec.vision.open, sources))
    is_raw = chat is False and isinstance(prompt, str)  # It then has the image tokens already.
    tokens = encode(spec.tokenizer, prompt if is_raw else messages, chat, system)
    return spec.vision.expand(tokens, images), images


def render(tokenizer: Any, messages: list[Message], tools: list[Message] | None = None) -> str:
    """A last assistant message is one to be continued."""
    resumes = messages[-1]["role"] == "assistant"
    return tokenizer.apply_chat_template(
        messages,
        tools=tools,
        tokenize=False,
        add_generation_prompt=not resumes,
        continue_final_message=resumes,
    )
