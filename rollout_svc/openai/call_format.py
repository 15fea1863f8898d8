"""Tells from a chat template whether its model's tool calls can be parsed."""

import contextlib
import functools
import itertools
import json
import operator
import re
from typing import Any

from paceline.models.chat import ToolsError
from rollout_svc.openai.tools import split_calls

_NAME, _KEY, _VALUE = "get_weather", "city", "Reykjavik"
_SCHEMA = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "Where."}},
    "required": [_KEY],
}
_TOOL = {"name": _NAME, "description": "Gives the weather.", "parameters": _SCHEMA}
_QUESTION = {"role": "user", "content": "Is it raining?"}

_ASKS_FOR_TAGGED_JSON = re.compile(r"""(?i)json[^\n]{0,200}<tool_call>|<tool_call>\s*\{+\s*["']""")
_OTHER_FORMAT = re.compile(
    r"""(?ix)
    <tool_call>\s* (?: \[ | <(?!/tool_call>) | \w+\( )  # A list, tags or Python, in Hermes' tags.
    | <function= | <[\w:]*invoke\b | <parameter= | <arg_key>
    | (?!</?tool_call>) [<\[] [^\s<>\[\]]{0,20} (?:tool|function).?(?:call|use) [^\s<>\[\]]* [>\]]
    | \[\w+\(\w+=                                       # A list of Python calls.
    | \[\s*\{\s*"name":[^{}]{0,80}"arguments"           # A list of JSON calls.
    | \bto=functions | \bAction\ Input: | ```tool_
    """
)


def check_call_format(tokenizer: Any) -> None:
    """Raises ToolsError if the model is to write its calls in a form that cannot be parsed."""
    if example := _unparsed_example(tokenizer, str(tokenizer.chat_template)):
        raise ToolsError(
            f"this model's chat template has it write tool calls as {example[:200]!r}, which "
            "cannot be parsed yet: only a JSON object can, bare or in <tool_call> tags. "
            "Use a template that asks for that, or describe the tools in a message"
        )


@functools.lru_cache(maxsize=8)
def _unparsed_example(tokenizer: Any, _template: str) -> str:
    """Returns a sample of the format, or "" if nothing speaks against parsing it."""
    instructions, written = _render(tokenizer), _written_call(tokenizer)
    if split_calls(written[: written.rfind("}") + 1])[1]:
        return ""
    if "<tool_call>" in written or _OTHER_FORMAT.search(written):
        return written
    if asked := _OTHER_FORMAT.search(instructions):
        return instructions[asked.start() :].partition("\n\n")[0][:80]
    if _ASKS_FOR_TAGGED_JSON.search(instructions):
        return ""
    if written or "json" in instructions.lower():
        return written
    # The template is silent, so the model will use the tags that it was trained with.
    tokens = tokenizer.get_added_vocab()
    return "" if "<tool_call>" in tokens else " ".join(filter(_OTHER_FORMAT.search, tokens))


def _written_call(tokenizer: Any) -> str:
    """Returns an earlier call as the template writes it, or "" if it writes none."""
    plain = _render(tokenizer, {"role": "assistant", "content": "\u00a7"})
    # Templates differ in the shapes that they take.
    for arguments in {_KEY: _VALUE}, json.dumps({_KEY: _VALUE}):
        for content in "", None:
            function = {"name": _NAME, "arguments": arguments}
            call = {"id": "call00001", "type": "function", "function": function}
            turn = {"role": "assistant", "content": content, "tool_calls": [call]}
            if _VALUE in (text := _render(tokenizer, turn)):
                shared = sum(itertools.takewhile(bool, map(operator.eq, plain, text)))
                return text[shared:].strip()
    return ""


def _render(tokenizer: Any, *replies: dict[str, Any]) -> str:
    """Returns a sample chat that offers a tool, or "" if the template rejects it."""
    tools = [{"type": "function", "function": _TOOL}]
    with contextlib.suppress(Exception):
        return tokenizer.apply_chat_template([_QUESTION, *replies], tools=tools, tokenize=False)
    return ""
