"""Tells a model's thinking from the reply that follows it."""

from collections.abc import Mapping
from typing import Any

HARMONY_ANALYSIS = "<|channel|>analysis<|message|>"
THINKING_TAGS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM, OLMo, Nemotron and most others.
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",  # EXAONE.
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral.
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi.
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command.
    "<|channel>thought": "<channel|>",  # Gemma 4.
    HARMONY_ANALYSIS: "<|channel|>final<|message|>",  # GPT-OSS.
}
"""Each tag that opens a model's thinking, with the tag that closes it."""


def has_thinking_mode(chat_template: str) -> bool:
    """Returns whether a chat template's source shows that its model can think before it replies."""
    signs = [*THINKING_TAGS, *THINKING_TAGS.values(), "enable_thinking", "reasoning_effort"]
    return any(sign in chat_template for sign in signs)


def is_switched_off(chat_template_kwargs: Mapping[str, Any]) -> bool:
    """Returns whether these variables tell a chat template that its model must not think."""
    off = {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"}
    return any(chat_template_kwargs.get(key) == value for key, value in off.items())


def open_thinking_tag(prompt: str) -> str:
    """Returns the opening tag that a rendered prompt ends with, or "" if it ends with none.

    Many templates write that tag themselves, so the completion begins inside the thinking.
    """
    return next((tag for tag in THINKING_TAGS if prompt.rstrip().endswith(tag)), "")


def unclosed_thinking_tag(text: str) -> str:
    """Returns the tag of the thinking that a text leaves open, or "" if it leaves none."""
    return next(filter(_after_closings(text).__contains__, THINKING_TAGS), "")


def after_thinking(completion: str) -> str | None:
    """Returns the text that follows all thinking, or None if the thinking never closes."""
    return None if unclosed_thinking_tag(completion) else _after_closings(completion)


def _after_closings(text: str) -> str:
    for closing in THINKING_TAGS.values():
        text = text.rpartition(closing)[2]
    return text
