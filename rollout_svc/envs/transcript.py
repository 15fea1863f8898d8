"""Keeps an episode's conversation as text, for people to read in the run's rollouts."""

import json
from typing import Any

from paceline.rewards.outcome import shortened

MAX_MESSAGES, MAX_CHARACTERS = 256, 100_000

Message = dict[str, str]


class Transcript:
    """Holds each message once, however often the agent sends it, and each reply as sampled."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._last_call: list[Message] = []

    def add_call(self, messages: list[dict[str, Any]]) -> Message:
        """Adds what is new in a call. Returns its reply, for the caller to fill in."""
        sent, before = list(map(_as_text, messages)), len(self._last_call)
        is_next = 0 < before < len(sent) and sent[before]["role"] == "assistant"
        known = before + 1 if is_next and sent[:before] == self._last_call else 0
        reply = {"role": "assistant", "content": ""}
        self._messages += [*sent[known:], reply]
        self._last_call = sent
        return reply

    def to_json(self) -> str:
        """Returns the messages. Beyond the limits, the middle ones and the longest are cut."""
        messages, half = self._messages, MAX_MESSAGES // 2
        if len(messages) > MAX_MESSAGES:
            note = f"[{len(messages) - MAX_MESSAGES + 1} messages are left out]"
            gap = {"role": "system", "content": note}
            messages = [*messages[:half], gap, *messages[1 - half :]]
        limit = _fair_share([len(message["content"]) for message in messages])
        cut = [m | {"content": shortened(m["content"], limit)} for m in messages]
        return json.dumps(cut, ensure_ascii=False)


def _as_text(message: dict[str, Any]) -> Message:
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text", "[image]") for part in content)
    content += "".join(json.dumps(call["function"]) for call in message.get("tool_calls", ()))
    return {"role": message["role"], "content": content}


def _fair_share(lengths: list[int]) -> int:
    """Returns the greatest length to cut texts to, for all to fit in `MAX_CHARACTERS`."""
    room = MAX_CHARACTERS
    for taken, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - taken)):
            return share
        room -= length
    return MAX_CHARACTERS
