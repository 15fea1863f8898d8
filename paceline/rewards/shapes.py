"""The two shapes in which a reward can get prompts and completions: text, or chat messages."""

import re

from paceline.data.chats import Message
from paceline.rewards.errors import FatalRewardError

_SHAPES = {"text": "strings", "chat": "lists of messages"}
# Python's messages for the likes of `text[0]["content"]`, `chat.split()` and `text + chat`.
_MIXED = r'can only concatenate (str \(not "list"\)|list \(not "str"\))'
_TEXT_USED_AS_CHAT = re.compile(
    r"string indices must be integers"
    r"|'str' object has no attribute '(get|items|keys|values|pop|copy|append)'"
    r"|'str' object is not a mapping|must be a mapping, not str"
    rf"|too many values to unpack \(expected 1|{_MIXED}"
)
_CHAT_USED_AS_TEXT = re.compile(
    r"'list' object has no attribute|got 'list'|, not '?list'?$|expected str instance, list found"
    f"|{_MIXED}"
)


class ShapeError(FatalRewardError):
    """A reward was written for the other shape, so it would fail on every group."""

    def __init__(self, reward: str, was_chat: bool, cause: str) -> None:
        given, wanted = ("chat", "text") if was_chat else ("text", "chat")
        super().__init__(
            f"the reward {reward} fails on prompts and completions that are {_SHAPES[given]} "
            f"({cause}), and works on {_SHAPES[wanted]}: set scoring.completions={wanted}"
        )


def suggests_other_shape(error: object, was_chat: bool) -> bool:
    """Returns whether Python raises this error when a value of one shape is used as the other."""
    signs = _CHAT_USED_AS_TEXT if was_chat else _TEXT_USED_AS_CHAT
    is_misuse = isinstance(error, TypeError | AttributeError | ValueError)
    return is_misuse and bool(signs.search(str(error)))


def as_chat(prompt: str | list[Message], system_prompt: str | None) -> list[Message]:
    """Returns the messages that the model is prompted with."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system_prompt and chat[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *chat]
    return chat


def as_text(prompt: str | list[Message]) -> str:
    """Returns a plain prompt as it is, and of a chat the text of its last user message."""
    if isinstance(prompt, str):
        return prompt
    content = next((m.get("content") for m in reversed(prompt) if m["role"] == "user"), "") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content)
