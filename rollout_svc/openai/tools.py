"""Finds tool calls in a reply: Hermes tags, as Qwen writes them, or Llama's bare JSON object."""

import json
import re
import uuid
from typing import Any

from rollout_svc.inference.text import Cutter

_OPEN = "<tool_call>"
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)


class ToolParser:
    """Passes text through until a call may have begun. Only the end tells whether it had."""

    def __init__(self) -> None:
        self._cutter, self._has_begun = Cutter([_OPEN]), False

    def add(self, text: str) -> str:
        if not self._has_begun and text.strip():
            self._has_begun, self._cutter.is_cut = True, text.lstrip().startswith("{")
        return self._cutter.add(text)

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The text that was held back, or else the calls that it held."""
        held = self._cutter.rest
        calls = [_call(body) for body in _TAGGED.findall(held) or [held]]
        if all(calls):
            return _TAGGED.sub("", held).strip() if _OPEN in held else "", calls
        return held, []


def _call(body: str) -> dict[str, Any]:
    """Empty if `body` is no call."""
    try:
        call = json.loads(body)
        name, arguments = call["name"], call["arguments" if "arguments" in call else "parameters"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}
    arguments = (
        arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    )
    function = {"name": str(name), "arguments": arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
