"""Parses a line of rollouts.jsonl, and turns what users put in it into text."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat

from paceline.config.environments import DEFAULT_ENVIRONMENT

Number = Annotated[int, Field(ge=0, lt=1 << 62)]
Message = dict[str, Any]


class Rollout(BaseModel):
    """Holds what the page shows of a record. Earlier releases wrote fewer fields."""

    step: Number
    environment: Annotated[str, Field(max_length=1000)] = DEFAULT_ENVIRONMENT
    prompt_id: Number
    epoch: Number = 0
    prompt: str | list[Message] = ""
    answer: Any = None
    completion: str
    messages: list[Message] | None = None
    reward: FiniteFloat | None
    rewards: dict[str, FiniteFloat] | None = None
    advantage: FiniteFloat | None = None
    extra: dict[str, str] | None = None
    finish_reason: str = "stop"
    versions: list[int] | None = None

    def asked(self) -> list[str]:
        """Returns the texts that are the same for a whole group."""
        return [*(turn["text"] for turn in turns(self.prompt)), as_text(self.answer)]

    def said(self) -> list[str]:
        """Returns the texts that are this rollout's own."""
        spoken = [turn["text"] for turn in turns(self.messages or [])]
        return [self.completion, *spoken, *(self.extra or {}).values()]


def parse(line: bytes) -> Rollout | None:
    """Returns None for a damaged line."""
    try:
        return Rollout.model_validate(json.loads(line.decode()))
    except (ValueError, RecursionError):
        return None


def skim(line: bytes) -> Rollout | None:
    """Parses a line without its arrays of numbers, which are most of it and take most of the time.

    A quote within a string is escaped, so these marks can only be keys. If one is a key of a
    user's own object, what is left does not parse, and the whole line is read.
    """
    start = line.find(b'"prompt_tokens": [')
    if start < 0 or (end := line.find(b'"completion": "', start)) < 0:
        return parse(line)
    contexts = line.find(b', "turns": [{"context": [', end)
    rest = line[end:] if contexts < 0 else line[end:contexts] + b"}"
    return parse(line[:start] + rest) or parse(line)


def turns(chat: str | list[Message]) -> list[dict[str, str]]:
    """Returns each message's `role` and `text`. A prompt's may have images and tool calls."""
    if isinstance(chat, str):
        return [{"role": "prompt", "text": chat}]
    return [
        {
            "role": as_text(message.get("role")),
            "text": "\n".join(_parts(message.get("content")) + _parts(message.get("tool_calls"))),
        }
        for message in chat
    ]


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _parts(content: Any) -> list[str]:
    match content:
        case list():
            return [text for part in content for text in _parts(part)]
        case {"text": value} | {"function": value}:
            return [as_text(value)]
        case {"type": str(kind)}:
            return [f"[{kind.removesuffix('_url')}]"]
    return [as_text(content)] if content else []
