"""Splits the reply to a chat into its reasoning, its content and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout_svc.openai.parsing.calls import Call, ToolParser
from rollout_svc.openai.parsing.formats import CallFormat
from rollout_svc.openai.parsing.reasoning import ReasoningParser


@dataclass(frozen=True)
class ReplyRules:
    """Says how to read the reply to one chat, and what that reply must be like."""

    open_tag: str = ""
    """The prompt has opened the model's thinking with this tag."""
    call_format: CallFormat | None = None
    """It is None if no tools are offered."""
    tools: Sequence[dict[str, Any]] = ()
    takes_one_call: bool = False
    forced: str = ""
    """This text begins a call, and is put where the model's thinking ends."""


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


class ReplyParser:
    """Gives the same parts, however the text is cut into pieces. Calls come with the last."""

    def __init__(self, rules: ReplyRules) -> None:
        self._rules, self._reasoning = rules, ReasoningParser(rules.open_tag)
        self._tools = rules.call_format and ToolParser(rules.call_format, rules.tools)

    def add(self, text: str, is_last: bool = False) -> Parts:
        reasoning, content = self._reasoning.add(text, is_last)
        if not self._tools:
            return Parts(reasoning, content, [])
        content = self._tools.add(content)
        rest, calls = self._tools.finish() if is_last else ("", [])
        return Parts(reasoning, content + rest, calls[:1] if self._rules.takes_one_call else calls)

    def ends_a_call(self, text: str) -> bool:
        """Adds text, and returns whether it has completed a call."""
        self.add(text)
        return bool(self._tools and self._tools.has_call())
