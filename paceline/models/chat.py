"""From a prompt, as text or as messages, to token ids."""

from typing import Any

Message = dict[str, Any]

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
