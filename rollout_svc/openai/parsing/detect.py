"""Chooses a model's format of tool calls: the one that parses what its chat template writes."""

import contextlib
import functools
import itertools
import json
import operator
import re
from typing import Any

from paceline.models.chat import ToolsError, render
from paceline.thinking import THINKING_TAGS
from rollout_svc.openai.parsing.calls import ToolParser
from rollout_svc.openai.parsing.formats import BARE_JSON, FORMATS, TAGGED_JSON, CallFormat

_NAME, _CITY, _THOUGHT = "get_weather", "Reykjavik", "Let me look."
_ARGUMENTS = {"city": _CITY, "days": 3}
_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How far ahead."},
    },
    "required": ["city"],
}
_TOOL = {"name": _NAME, "description": "Gives the weather.", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _TOOL}]
_QUESTION = {"role": "user", "content": "Is it raining?"}

_ASKS_FOR_TAGGED_JSON = re.compile(r"""(?i)json[^\n]{0,200}<tool_call>|<tool_call>\s*\{+\s*["']""")
_NOT_JSON = re.compile(
    r"""(?ix)
    <tool_call>\s* (?: \[ | <(?!/tool_call>) | \w+\( )  # A list, tags or Python, in Hermes' tags.
    | <function= | <[\w:]*invoke\b | <parameter= | <arg_key>
    | (?!</?tool_call>) [<\[] [^\s<>\[\]]{0,20} (?:tool|function).?(?:call|use) [^\s<>\[\]]* [>\]]
    | \[\w+\(\w+=                                       # A list of Python calls.
    | \[\s*\{\s*"name":[^{}]{0,80}"arguments"           # A list of JSON calls.
    | \bto=functions | \bAction\ Input: | ```tool_
    """
)
_CLOSING = "|".join(map(re.escape, THINKING_TAGS.values()))


def call_format_of(tokenizer: Any) -> CallFormat:
    """Raises ToolsError if the model is to write its calls in a form that cannot be parsed."""
    found = _detect(tokenizer, str(tokenizer.chat_template))
    if isinstance(found, str):
        raise ToolsError(
            f"this model's chat template has it write tool calls as {found[:200]!r}, which cannot "
            "be parsed. Use a template that asks for a JSON object in <tool_call> tags, or "
            "describe the tools in a message"
        )
    return found


def describe_tool_calls(tokenizer: Any) -> str:
    """Returns a sentence for the log, which says whether the model can be offered tools."""
    try:
        render(tokenizer, [_QUESTION], _TOOLS)
        return f"Tool calls are parsed in the form {call_format_of(tokenizer).example!r}"
    except Exception as error:
        cause = error if tokenizer.chat_template else "this model has no chat template"
        return f"Requests with tools will be refused: {cause}"


@functools.lru_cache(maxsize=8)
def space_before_call(tokenizer: Any, _template: str) -> str:
    """Returns the space that the template writes between the thinking and a call."""
    written = _with_call(tokenizer, reasoning_content=_THOUGHT, thinking=_THOUGHT)
    found = re.search(rf"{re.escape(_THOUGHT)}\s*(?:{_CLOSING})(\s*)", written)
    return found[1] if found else ""


@functools.lru_cache(maxsize=8)
def _detect(tokenizer: Any, _template: str) -> CallFormat | str:
    """Returns the format, or else a sample of the unknown one."""
    plain, text = _render(tokenizer, content="\u00a7"), _with_call(tokenizer)
    shared = sum(itertools.takewhile(bool, map(operator.eq, plain, text)))
    written = text[shared:].rstrip()
    if found := next((form for form in FORMATS if _parses(form, written)), None):
        return BARE_JSON if found is TAGGED_JSON and "<tool_call>" not in written else found
    if "<tool_call>" in written or _NOT_JSON.search(written):
        return written
    # The template writes no calls, or only describes them. It may say how a new one looks.
    instructions = _render(tokenizer)
    if found := next((f for f in FORMATS if f.sign and f.sign in instructions), None):
        return found
    if asked := _NOT_JSON.search(instructions):
        return instructions[asked.start() :].partition("\n\n")[0][:80]
    if _ASKS_FOR_TAGGED_JSON.search(instructions):
        return TAGGED_JSON
    if written or "json" in instructions.lower():
        return written or TAGGED_JSON
    # The template is silent, so the model will use the tags that it was trained with.
    tokens = tokenizer.get_added_vocab()
    if found := next((form for form in FORMATS if form.sign in tokens), None):
        return found
    others = "" if "<tool_call>" in tokens else " ".join(filter(_NOT_JSON.search, tokens))
    return others or TAGGED_JSON


def _parses(form: CallFormat, written: str) -> bool:
    for text in written, written[: written.rfind("}") + 1]:  # Nothing may follow a bare call.
        parser = ToolParser(form, _TOOLS)
        parser.add(text)
        with contextlib.suppress(ValueError):
            (function,) = (call["function"] for call in parser.finish()[1])
            return (function["name"], json.loads(function["arguments"])) == (_NAME, _ARGUMENTS)
    return False


def _with_call(tokenizer: Any, **reasoning: str) -> str:
    """Returns a sample chat that ends with a call, or "" if the template writes no calls."""
    # Templates differ in the shapes that they take.
    for arguments in _ARGUMENTS, json.dumps(_ARGUMENTS):
        for content in "", None:
            function = {"name": _NAME, "arguments": arguments}
            calls = [{"id": "call00001", "type": "function", "function": function}]
            if _CITY in (
                text := _render(tokenizer, content=content, tool_calls=calls, **reasoning)
            ):
                return text
    return ""


def _render(tokenizer: Any, **reply: Any) -> str:
    """Returns a sample chat that offers a tool, or "" if the template rejects it."""
    messages = [_QUESTION, {"role": "assistant"} | reply] if reply else [_QUESTION]
    with contextlib.suppress(Exception):
        return tokenizer.apply_chat_template(messages, tools=_TOOLS, tokenize=False)
    return ""
