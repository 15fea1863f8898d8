"""Finds tool calls in a reply: Hermes tags, as Qwen writes them, or Llama's bare JSON object.

What a model writes while it thinks is never a call.
"""

import json
import re
import uuid
from typing import Any

from paceline.thinking import THINKING_TAGS
from rollout_svc.inference.text import unambiguous_length

Call = dict[str, Any]

_OPEN = "<tool_call>"
_CLOSINGS = tuple(THINKING_TAGS.values())
_TAG = re.compile("|".join(map(re.escape, [_OPEN, *THINKING_TAGS, *_CLOSINGS])))
_SPACE = re.compile(r"\s*")
_TAGGED_END = re.compile(r"\s*+(?:</tool_call>|\Z)")
# Special tokens may surround a bare call, as Llama's <|python_tag|> does.
_MARGIN = r"\s*+(?:<\|\w+\|>\s*+){0,3}"
_BARE_START, _BARE_END = re.compile(_MARGIN + r"(?=\{)"), re.compile(_MARGIN + r"\Z")
_MAYBE_BARE = re.compile(_MARGIN + r"(?:\{|(?:<(?:\|\w*\|?)?)?\Z)")
_MAYBE_CALL = re.compile(f"{_OPEN}|(?:{'|'.join(map(re.escape, _CLOSINGS))}){_MAYBE_BARE.pattern}")


class ToolParser:
    """Passes text through until a call may have begun. Only the end tells whether it had."""

    def __init__(self, is_thinking: bool = False) -> None:
        """`is_thinking` says that the prompt has opened the thinking."""
        self._is_thinking, self._passed, self._held = is_thinking, list[str](), ""

    def add(self, text: str) -> str:
        self._held += text
        if not self._passed and _MAYBE_BARE.match(self._held):
            return ""
        call = _MAYBE_CALL.search(self._held)
        end = call.start() if call else unambiguous_length(self._held, [_OPEN, *_CLOSINGS])
        if passed := self._held[:end].rstrip():  # Space before a call is no content.
            self._passed.append(passed)
            self._held = self._held[len(passed) :]
        return passed

    def finish(self) -> tuple[str, list[Call]]:
        """Returns the content that was held back, and the reply's calls."""
        passed = "".join(self._passed)
        content, calls = split_calls(passed + self._held, self._is_thinking)
        return content[len(passed) :], calls


def split_calls(reply: str, is_thinking: bool = False) -> tuple[str, list[Call]]:
    """Returns a reply without its calls, and the calls. With a malformed one, it is all text."""
    found: list[tuple[int, int, Call]] = []
    at, is_malformed, may_be_bare = 0, False, not is_thinking
    while True:
        if may_be_bare and (bare := _call_between(_BARE_START, _BARE_END, reply, at)):
            found.append((at, *bare))
            break
        if not (tag := _TAG.search(reply, at)):
            break
        at, may_be_bare = tag.end(), tag[0] in _CLOSINGS
        if tag[0] in THINKING_TAGS:
            is_thinking = True
        elif tag[0] in _CLOSINGS:
            if not is_thinking:  # Nothing opened it, so all before it was thinking.
                found, is_malformed = [], False
            is_thinking = False
        elif not (is_thinking or is_malformed):
            if tagged := _call_between(_SPACE, _TAGGED_END, reply, at):
                found.append((tag.start(), *tagged))
                at = tagged[0]  # Tags within its arguments mean nothing.
            else:
                is_malformed = True
    if is_malformed or not found:
        return reply, []
    starts, ends, calls = zip(*found, strict=True)
    between = zip([0, *ends], [*starts, len(reply)], strict=True)
    return "".join(reply[start:end] for start, end in between).rstrip(), list(calls)


def _call_between(
    before: re.Pattern[str], after: re.Pattern[str], reply: str, at: int
) -> tuple[int, Call] | None:
    """Returns the end of the call that begins at `at`, and the call. None if there is none."""
    if not (opening := before.match(reply, at)):
        return None
    try:
        call, end = json.JSONDecoder().raw_decode(reply, opening.end())
        name, arguments = call["name"], call["arguments" if "arguments" in call else "parameters"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if not (closing := after.match(reply, end)):
        return None
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    identity = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
    return closing.end(), identity | {"function": {"name": str(name), "arguments": arguments}}
