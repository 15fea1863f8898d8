"""Lists the formats in which models write tool calls."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollout_svc.openai.parsing.arguments import Reader, read_json, read_keywords, read_tagged

Functions = list[dict[str, Any]]

_dumps = functools.partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class CallFormat:
    """A call matches `head`, `arguments` and `tail` in turn. `more` joins the calls of a list."""

    example: str
    """A call begins like this, with its function's name for NAME."""
    openings: tuple[str, ...]
    """Every call begins with one of these. The first is forced on a model that must call."""
    head: str
    """Without a group `name`, the arguments are a JSON object that holds the name too."""
    arguments: Reader
    tail: str
    more: str = ""
    end: str = ""
    """A call cannot be whole before this text. It is empty if a reply has only one call."""
    sign: str = ""
    """This text, in a template's instructions or in a vocabulary, points to the format."""
    has_short_ids: bool = False
    write: Callable[[Functions], str] | None = None
    """Spells earlier calls, in a format whose templates may leave that to the client."""


def _write_tagged_json(functions: Functions) -> str:
    return "\n".join(f"<tool_call>\n{_dumps(function)}\n</tool_call>" for function in functions)


def _write_python_list(functions: Functions) -> str:
    def call(name: str, arguments: dict[str, Any]) -> str:
        keywords = (f"{key}={_dumps(value)}" for key, value in arguments.items())
        return f"{name}({', '.join(keywords)})"

    calls = (call(**function) for function in functions)
    return f"<|tool_call_start|>[{', '.join(calls)}]<|tool_call_end|>"


_NAME = r"(?P<name>[\w.-]++)"
_MARGIN = r"\s*+(?:<\|\w+\|>\s*+){0,3}"  # Such as Llama's <|python_tag|>.

TAGGED_JSON = CallFormat(  # Hermes, Qwen2.5, Qwen3 and SmolLM3.
    example='<tool_call>\n{"name": "NAME",',
    openings=("<tool_call>",),
    head=r"<tool_call>\s*+",
    arguments=read_json,
    tail=r"\s*+(?:</tool_call>|\Z)",
    end="</tool_call>",
    write=_write_tagged_json,
)
BARE_JSON = CallFormat(  # Llama 3. The call is the whole reply.
    example='{"name": "NAME",',
    openings=('{"name":',),
    head=_MARGIN + r"(?=\{)",
    arguments=read_json,
    tail=_MARGIN + r"\Z",
)


def _dsml(block: str) -> CallFormat:
    """Returns DeepSeek's format, whose versions differ in the name of the block of calls."""
    tag = "\uff5cDSML\uff5c" + " " * block.startswith(" ")
    opening, invoke = f"<{tag}{block.strip()}>", rf'\s*+<{tag}invoke name="{_NAME}">'
    return CallFormat(
        example=f'{opening}\n<{tag}invoke name="NAME">\n',
        openings=(opening,),
        head=opening + invoke,
        arguments=read_tagged(
            rf'\s*+<{tag}parameter name="(?P<key>[^"]++)"[^>]*+>(?P<value>.*?)</{tag}parameter>'
        ),
        more=rf"\s*+</{tag}invoke>{invoke}",
        tail=rf"\s*+</{tag}invoke>\s*+(?:</{opening[1:]}|\Z)",
        end=f"</{tag}invoke>",
    )


FORMATS = (
    TAGGED_JSON,
    BARE_JSON,
    CallFormat(  # Qwen3.5, Qwen3.6, Qwen3-Coder and Nemotron 3.
        example="<tool_call>\n<function=NAME>\n",
        openings=("<tool_call>", "<function="),
        head=rf"(?:<tool_call>\s*+)?<function={_NAME}>",
        arguments=read_tagged(
            r"\s*+<parameter=(?P<key>[^>\n]++)>\n?(?P<value>.*?)\n?</parameter>"
            r"(?=\s*+<(?:parameter=|/function>))"
        ),
        tail=r"\s*+</function>(?:\s*+</tool_call>)?",
        end="</tool_call>",
        sign="<parameter=",
    ),
    CallFormat(  # GLM.
        example="<tool_call>NAME",
        openings=("<tool_call>",),
        head=rf"<tool_call>\s*+{_NAME}",
        arguments=read_tagged(
            r"\s*+<arg_key>(?P<key>[^<]++)</arg_key>\s*+<arg_value>(?P<value>.*?)</arg_value>"
        ),
        tail=r"\s*+</tool_call>",
        end="</tool_call>",
        sign="<arg_key>",
    ),
    CallFormat(  # GPT-OSS's harmony, with the recipient before the channel or after it.
        example=" to=functions.NAME<|channel|>commentary json<|message|>",
        openings=(" to=functions", "<|channel|>"),
        head=rf"(?:<\|channel\|>\w++)? to=functions\.{_NAME}[^{{]{{0,80}}+",
        arguments=read_json,
        tail=r"(?:\s*+<\|(?:call|end)\|>)?",
        sign="namespace functions",
    ),
    CallFormat(  # Gemma 4.
        example="<|tool_call>call:NAME{",
        openings=("<|tool_call>",),
        head=rf"<\|tool_call>call:{_NAME}(?=\{{)",
        arguments=read_keywords,
        tail=r"\s*+(?:<tool_call\|>(?:<\|tool_response>)?|\Z)",
        end="<tool_call|>",
        sign="<|tool_call>",
    ),
    CallFormat(  # Mistral, since its tokenizer's version 11.
        example="[TOOL_CALLS]NAME[ARGS]",
        openings=("[TOOL_CALLS]",),
        head=rf"\[TOOL_CALLS]\s*+{_NAME}(?:\[CALL_ID]\w++)?\[ARGS]\s*+",
        arguments=read_json,
        tail="",
        end="}",
        sign="[ARGS]",
        has_short_ids=True,
    ),
    CallFormat(  # Earlier Mistral.
        example='[TOOL_CALLS][{"name": "NAME",',
        openings=("[TOOL_CALLS]",),
        head=r"\[TOOL_CALLS]\s*+\[\s*+",
        arguments=read_json,
        more=r"\s*+,\s*+(?=\{)",
        tail=r"[\s,]*+(?:]|\Z)",
        end="}",
        has_short_ids=True,
    ),
    CallFormat(  # LFM2 and LFM2.5.
        example="<|tool_call_start|>[NAME(",
        openings=("<|tool_call_start|>",),
        head=rf"<\|tool_call_start\|>\s*+\[\s*+{_NAME}(?=\()",
        arguments=read_keywords,
        more=rf"\s*+,\s*+{_NAME}(?=\()",
        tail=r"[\s,]*+]?\s*+(?:<\|tool_call_end\|>|\Z)",
        end=")",
        sign="<|tool_call_start|>",
        write=_write_python_list,
    ),
    CallFormat(  # OLMo 3.
        example="<function_calls>NAME(",
        openings=("<function_calls>",),
        head=rf"<function_calls>\s*+{_NAME}(?=\()",
        arguments=read_keywords,
        more=rf"\s*+{_NAME}(?=\()",
        tail=r"\s*+(?:</function_calls>|\Z)",
        end=")",
    ),
    *map(_dsml, ["function_calls", "tool_calls", " calls"]),
)
