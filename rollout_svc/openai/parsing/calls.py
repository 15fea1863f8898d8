"""Finds the tool calls in a reply. What a model writes while it thinks is never a call."""

import contextlib
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from paceline.thinking import THINKING_TAGS
from rollout_svc.openai.parsing.formats import BARE_JSON, TAGGED_JSON, CallFormat
from rollout_svc.openai.parsing.holdback import Holdback

Call = dict[str, Any]
_Found = tuple[int, int, list[Call]]
"""Where some calls begin and end in a reply, and those calls."""

_CLOSINGS = tuple(THINKING_TAGS.values())
# A look for the end of a call, or a failed attempt to read one, may cross the whole reply.
_MAX_LOOKS, _MAX_FAILURES = 64, 16


class ToolParser:
    """Passes text through until a call may have begun. Only the end tells whether it had."""

    def __init__(self, call_format: CallFormat, tools: Sequence[dict[str, Any]] = ()) -> None:
        # A model that is taught one of the two forms of JSON often writes the other.
        self._takes_bare = call_format in (TAGGED_JSON, BARE_JSON)
        self._format = TAGGED_JSON if self._takes_bare else call_format
        self._tools, marks = tools, (*self._format.openings, *_CLOSINGS)
        self._holdback, self._mark = Holdback((*marks, "<|")), _any_of(marks)
        self._passed, self._held = list[str](), list[str]()
        self._recent, self._looks = "", 0

    def add(self, text: str) -> str:
        """Returns the content that has become certain."""
        self._recent = self._recent[max(0, len(self._recent) + 1 - len(self._format.end)) :] + text
        if self._held:
            self._held.append(text)
            return ""
        text = self._holdback.add(text, False)
        mark = self._mark.search(text)
        passed = text[: mark.start()].rstrip() if mark else text
        if self._takes_bare and not self._passed and text.lstrip().startswith(("{", "<|")):
            passed = ""
        if passed != text:
            self._held.append(text[len(passed) :] + self._holdback.add("", True))
        if passed:
            self._passed.append(passed)
        return passed

    def has_call(self) -> bool:
        """Returns whether the text that was just added has completed a call."""
        if not (self._held and self._format.end and self._format.end in self._recent):
            return False
        self._looks += 1
        return self._looks <= _MAX_LOOKS and bool(self.finish()[1])

    def finish(self) -> tuple[str, list[Call]]:
        """Returns the content that was held back, and the calls. If one is malformed, none is."""
        passed = "".join(self._passed)
        reply = passed + ("".join(self._held) or self._holdback.add("", True))
        if not (found := self._find(reply)):
            return reply[len(passed) :], []
        starts, ends, calls = zip(*found, strict=True)
        between = zip([0, *ends], [*starts, len(reply)], strict=True)
        content = "".join(reply[start:end] for start, end in between).rstrip()
        return content[len(passed) :], [call for some in calls for call in some]

    def _find(self, reply: str) -> list[_Found]:
        tags = _any_of((*THINKING_TAGS, *_CLOSINGS, *self._format.openings))
        schemas, found = _argument_schemas(self._tools), list[_Found]()
        at, failures, is_thinking, is_malformed, may_be_bare = 0, 0, False, False, True
        while failures < _MAX_FAILURES:
            if self._takes_bare and may_be_bare and not is_malformed:
                if bare := _read(BARE_JSON, reply, at, schemas):
                    return [*found, bare]
                failures += 1
            if not (tag := tags.search(reply, at)):
                return [] if is_malformed else found
            at, may_be_bare = tag.end(), tag[0] in _CLOSINGS
            if tag[0] in THINKING_TAGS:
                is_thinking = True
            elif tag[0] in _CLOSINGS:
                if not is_thinking:  # Nothing opened it, so all before it was thinking.
                    found, is_malformed = [], False
                is_thinking = False
            elif not (is_thinking or is_malformed):
                if some := _read(self._format, reply, tag.start(), schemas):
                    found.append(some)
                    at = some[1]  # Tags within its arguments mean nothing.
                else:
                    is_malformed, failures = True, failures + 1
        return []


def _read(form: CallFormat, reply: str, start: int, schemas: dict[str, Any]) -> _Found | None:
    """Returns the call, or the list of calls, that begins at `start`. None if it is malformed."""
    calls, head = [], re.compile(form.head).match(reply, start)
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        while head:
            name = head.groupdict().get("name")
            arguments, at = form.arguments(reply, head.end(), schemas.get(name or "", {}))
            if name is None:
                key = "arguments" if "arguments" in arguments else "parameters"
                name, arguments = str(arguments["name"]), arguments[key]
            calls.append(_call(name, arguments, form))
            if form.more and (head := re.compile(form.more).match(reply, at)):
                continue
            tail = re.compile(form.tail).match(reply, at)
            return (start, tail.end(), calls) if tail else None
    return None


def _call(name: str, arguments: Any, form: CallFormat) -> Call:
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + arguments).encode()  # An escape may stand for half of a character.
    unique = uuid.uuid4().hex
    identity = unique[:9] if form.has_short_ids else f"call_{unique[:24]}"
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _argument_schemas(tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the schemas of each tool's arguments, by the tool's name."""
    schemas = {}
    for tool in tools:
        match tool.get("function", tool):
            case {"name": str(name), "parameters": {"properties": dict(properties)}}:
                schemas[name] = properties
    return schemas


def _any_of(marks: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, marks)))
