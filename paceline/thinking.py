"""Tells a model's thinking from the reply that follows it."""

THINKING_TAGS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM, OLMo, Nemotron and most others.
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",  # EXAONE.
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral.
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi.
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command.
    "<|channel>thought": "<channel|>",  # Gemma 4.
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # GPT-OSS.
}
"""Each tag that opens a model's thinking, with the tag that closes it."""


def has_thinking_mode(chat_template: str) -> bool:
    """Returns whether a chat template's source shows that its model can think before it replies."""
    signs = [*THINKING_TAGS, *THINKING_TAGS.values(), "enable_thinking", "reasoning_effort"]
    return any(sign in chat_template for sign in signs)


def open_thinking_tag(prompt: str) -> str:
    """Returns the opening tag that a rendered prompt ends with, or "" if it ends with none.

    Many templates write that tag themselves, so the completion begins inside the thinking.
    """
    return next((tag for tag in THINKING_TAGS if prompt.rstrip().endswith(tag)), "")


def after_thinking(completion: str) -> str | None:
    """Returns the text that follows all thinking, or None if the thinking never closes."""
    reply = completion
    for closing in THINKING_TAGS.values():
        reply = reply.rpartition(closing)[2]
    return None if any(opening in reply for opening in THINKING_TAGS) else reply
