"""Tiny chat templates, one for each format of tool calls, and a reply's way through them."""

import json

from rollout_svc.openai.parsing.reply import ReplyParser

USER = {"role": "user", "content": "Go."}
SHOWS_TOOLS = "{{ tools | tojson if tools }}"
SCHEMAS = {
    "at": {"type": "string"},
    "code": {"type": "string"},
    "times": {"type": "integer"},
    "twice": {"type": "boolean"},
    "where": {"type": "object"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does that.",
            "parameters": {
                "type": "object",
                "properties": {key: s | {"description": key} for key, s in SCHEMAS.items()},
            },
        },
    }
    for name in ("look", "look_up")
]
ARGUMENTS = {
    "at": '  a "lamp" (é), {k: [1\n\\d </think>',
    "code": "007",
    "times": -3,
    "twice": True,
    "where": {"rooms": [1.5, "2", None]},
}

_GEMMA = (
    "{% macro gemma(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ gemma(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ gemma(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_PARTS = {
    "NAME": "{{ c.function.name }}",
    "BOTH": "{{ c.function | tojson }}",
    "JSON": "{{ c.function.arguments | tojson }}",
    "GEMMA": "{{ gemma(c.function.arguments) }}",
    "EACH": "{% for k, v in c.function.arguments.items() %}",
    "DONE": "{% endfor %}",
    "KEY": "{{ k }}",
    "TEXT": "{{ v if v is string else v | tojson }}",
    "PYTHON": "{{ ([v] | string)[1:-1] }}",
    "COMMA": "{{ ', ' if not loop.last }}",
    "\n": "{{ '\\n' }}",
}
_DSML = "\uff5cDSML\uff5c"


def writing(call, before="", after="", thinking="<think>\nTHOUGHT\n</think>\n\n"):
    """Returns a template that writes each call like `call`, between `before` and `after`."""
    calls = before + "{% for c in m.tool_calls %}" + call + "{% endfor %}" + after
    reply = (
        "<go>{% if m.reasoning_content %}"
        + thinking.replace("THOUGHT", "{{ m.reasoning_content }}")
        + "{% endif %}{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}"
    )
    for part, source in _PARTS.items():
        reply = reply.replace(part, source)
    return (
        f"{_GEMMA}{SHOWS_TOOLS}"
        "{% for m in messages %}{% if m.role == 'assistant' %}" + reply + "{% else %}"
        "[{{ m.role }}] {{ m.content }}{% endif %}<end>{% endfor %}"
        "{{ '<go>' if add_generation_prompt }}"
    )


TEMPLATES = {
    "json": writing("<tool_call>\nBOTH\n</tool_call>"),
    "bare": writing("BOTH"),
    "xml": writing(
        "<tool_call>\n<function=NAME>\nEACH<parameter=KEY>\nTEXT\n</parameter>\nDONE"
        "</function>\n</tool_call>"
    ),
    "glm": writing(
        "<tool_call>NAMEEACH<arg_key>KEY</arg_key><arg_value>TEXT</arg_value>DONE</tool_call>"
    ),
    "harmony": writing(
        " to=functions.NAME<|channel|>commentary json<|message|>JSON",
        thinking="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant",
    ),
    "gemma": writing(
        "<|tool_call>call:NAMEGEMMA<tool_call|>", thinking="<|channel>thought\nTHOUGHT\n<channel|>"
    ),
    "mistral": writing("[TOOL_CALLS]NAME[ARGS]JSON", thinking="[THINK]THOUGHT[/THINK]"),
    "mistral list": writing("BOTHCOMMA", "[TOOL_CALLS][", "]"),
    "lfm": writing(
        "NAME(EACHKEY=PYTHONCOMMADONE)COMMA", "<|tool_call_start|>[", "]<|tool_call_end|>"
    ),
    "olmo": writing("NAME(EACHKEY=PYTHONCOMMADONE)\n", "<function_calls>", "</function_calls>"),
    "dsml": writing(
        f'\n<{_DSML}invoke name="NAME">\nEACH<{_DSML}parameter name="KEY">TEXT</{_DSML}parameter>'
        f"DONE</{_DSML}invoke>",
        f"<{_DSML}tool_calls>",
        f"</{_DSML}tool_calls>",
    ),
}
ONE_CALL_A_REPLY = "bare", "harmony"


def with_replies(template):
    """Returns a tiny image-text model's template, with `=` before earlier replies too."""
    loop = "{% for m in messages %}"
    return template.replace(loop, loop + "{{ '=' if m.role == 'assistant' }}")


def calling(*calls, **fields):
    """Returns an assistant's message with these pairs of a name and its arguments."""
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def parsed(pieces, rules):
    """Returns a reply's reasoning, its content, and each call's name and arguments."""
    parser = ReplyParser(rules)
    parts = [*map(parser.add, pieces), parser.add("", True)]
    functions = [call["function"] for call in parts[-1].calls]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


def parsed_in_any_split(text, rules):
    whole = parsed([text], rules)
    for pieces in text, *([text[:at], text[at:]] for at in range(len(text))):
        assert parsed(pieces, rules) == whole, pieces
    return whole
