"""What a reply is split into, in every format, however it is cut into pieces."""

import json
import re

import pytest

from paceline.models import chat
from rollout_svc.openai.parsing import calls as calls_module
from rollout_svc.openai.parsing.detect import call_format_of
from rollout_svc.openai.parsing.formats import TAGGED_JSON
from rollout_svc.openai.parsing.reply import ReplyParser, ReplyRules
from tests.support.scripted import byte_tokenizer
from tests.support.templates import (
    ARGUMENTS,
    ONE_CALL_A_REPLY,
    TEMPLATES,
    TOOLS,
    USER,
    calling,
    parsed,
    parsed_in_any_split,
)

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
TOKENIZERS = {name: byte_tokenizer(template) for name, template in TEMPLATES.items()}
each_format = pytest.mark.parametrize("name", TEMPLATES)


def rules_of(name, tools=TOOLS, **fields):
    return ReplyRules(call_format=call_format_of(TOKENIZERS[name]), tools=tools, **fields)


def written(name, *calls, **fields):
    text = chat.render(TOKENIZERS[name], [USER, calling(*calls, **fields), USER])
    return text.split("<go>")[1].split("<end>")[0]


@pytest.mark.parametrize(
    ("open_tag", "text", "reasoning", "content"),
    [
        ("", "<think>\nA\n\nB\n</think>\n\n  C\n", "A\n\nB", "  C\n"),
        ("", "\n<think></think>\nC", "", "C"),
        ("<think>", "A</think>C", "A", "C"),
        ("<think>", "Cut off </thi", "Cut off </thi", ""),
        ("", "<think>A [/THINK] B</think>", "A [/THINK] B", ""),
        ("", "[THINK]A[/THINK]C", "A", "C"),
        ("", "<|channel>thought\nA\n<channel|>C", "A", "C"),
        ("", f"{ANALYSIS}A{NEXT}{FINAL}C", "A", "C"),
        ("", f"{FINAL}C", "", "C"),
        ("", "\nUse <think> and </think>. <thi", "", "\nUse <think> and </think>. <thi"),
    ],
)
def test_the_thinking_that_opens_a_reply_is_its_reasoning(open_tag, text, reasoning, content):
    assert parsed_in_any_split(text, ReplyRules(open_tag)) == (reasoning, content, [])


def test_text_is_passed_on_as_it_comes():
    parser = ReplyParser(ReplyRules(call_format=TAGGED_JSON))
    assert parser.add("<think>Hm.") == ("Hm.", "", [])
    assert parser.add("</think>So {1, 2} <tool") == ("", "So {1, 2}", [])


def bare(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def tagged(name, **arguments):
    return f"<tool_call>\n{bare(name, **arguments)}\n</tool_call>"


RASH, REAL = tagged("discard"), tagged("look")


@pytest.mark.parametrize(
    ("open_tag", "text", "content", "count"),
    [
        ("", f"Sure.{REAL}\n{REAL}", "Sure.", 2),
        ("", f"A {REAL} B", "A  B", 1),
        ("", f"<think>I need a <tool_call> tag.</think>{REAL}", "", 1),
        ("", f"<think>{RASH}</think> No need.\n", " No need.\n", 0),
        ("", f"<think>Maybe {RASH}", "", 0),
        ("<think>", bare("discard"), "", 0),
        ("<think>", f"Maybe {RASH}</think>{REAL}", "", 1),
        ("", f"So <think>{RASH}</think>{REAL}", f"So <think>{RASH}</think>", 1),
        ("", f"Hm {RASH} <tool_call></think>{REAL}", f"Hm {RASH} <tool_call></think>", 1),
        ("", f"<think>Hm.</think>\n\n{bare('look')}", "", 1),
        ("", f"Hm.</think>{bare('look')}", "Hm.</think>", 1),
        ("", f"<|python_tag|>{bare('look').replace('arguments', 'parameters')}", "", 1),
        ("", tagged("look", at="</think> <think> </tool_call>"), "", 1),
        ("", bare("look", at="<think> <tool_call>"), "", 1),
        ("", f"<|START_THINKING|>{bare('discard')}<|END_THINKING|>{REAL}", "", 1),
    ],
)
def test_only_calls_outside_thinking_count(open_tag, text, content, count):
    _, found, calls = parsed_in_any_split(text, ReplyRules(open_tag, TAGGED_JSON))
    assert (found, [name for name, _ in calls]) == (content, ["look"] * count)


@pytest.mark.parametrize(
    "text",
    [
        '{"not": "a call"}',
        "1 <tool",
        f"{REAL} <tool_call>{{oops</tool_call>",
        tagged("look", at="\ud800"),
        tagged("look", at=float("nan")),
        "<tool_call>" + "[" * 100_000,
    ],
    ids=range(6),
)
def test_a_reply_with_a_malformed_call_is_text(text):
    assert parsed([text], ReplyRules(call_format=TAGGED_JSON)) == ("", text, [])


@each_format
def test_calls_come_back_as_the_template_wrote_them(name):
    calls = [("look", ARGUMENTS), ("look_up", {})][: 1 if name in ONE_CALL_A_REPLY else 2]
    thought = f"Maybe {written(name, ('discard', {})).strip()} or not."
    text = written(name, *calls, reasoning_content=thought)
    for pieces in [text], text:
        assert parsed(pieces, rules_of(name)) == (thought, "", calls)


@each_format
def test_a_call_that_is_cut_off_within_its_arguments_is_text(name):
    text = written(name, ("look", {"at": "lamp", "code": "last"}))
    for end in range(text.index("last") + 5):
        assert parsed([text[:end]], rules_of(name)) == ("", text[:end], [])


@each_format
def test_a_forced_opening_is_how_the_template_begins_that_call(name):
    form, text = rules_of(name).call_format, written(name, ("look", ARGUMENTS))
    assert text.startswith(form.example.replace("NAME", "look"))
    assert text.startswith(form.openings[0])


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in ONE_CALL_A_REPLY])
def test_the_end_of_the_first_call_is_noticed(name):
    first = "look", ARGUMENTS
    text = written(name, first, ("look_up", {}), reasoning_content=written(name, ("discard", {})))
    parser = ReplyParser(rules_of(name))
    end = next(at for at, character in enumerate(text, 1) if parser.ends_a_call(character))
    assert parsed([text[:end]], rules_of(name))[1:] == ("", [first])


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        (
            "harmony",
            f"{ANALYSIS}A{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}<|channel|>commentary"
            ' to=functions.look <|constrain|>json<|message|>{"at":"it\'s"}<|call|>',
            "Wait.",
        ),
        ("xml", "So\n<function=look><parameter=at>it's</parameter></function>", "So"),
        (
            "glm",
            "<tool_call>look\n<arg_key>at</arg_key>\n<arg_value>it's</arg_value>\n</tool_call>",
            "",
        ),
        ("mistral", 'So[TOOL_CALLS]look[CALL_ID]a12345678[ARGS]{"at": "it\'s"}', "So"),
        ("lfm", "<|tool_call_start|>[look(at='it\\'s')]<|tool_call_end|>So", "So"),
        ("olmo", '<function_calls>look(at="it\\u0027s")</function_calls>', ""),
    ],
)
def test_a_model_may_spell_a_call_otherwise_than_its_template(name, text, content):
    assert parsed_in_any_split(text, rules_of(name))[1:] == (content, [("look", {"at": "it's"})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '"7"', '"7"'),
        ({"type": "string"}, "\n  x </parameter> y\n", "\n  x </parameter> y\n"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "7 or so", "7 or so"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', (None,  1e-3)]", ["a", [None, 0.001]]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Place"}, '{"a": 1}', {"a": 1}),
        ({}, "words", "words"),
    ],
)
def test_the_schema_gives_unquoted_text_its_type(schema, text, value):
    tools = [{"name": "look", "parameters": {"properties": {"at": schema}}}]
    reply = written("xml", ("look", {"at": text}))
    assert parsed([reply], rules_of("xml", tools))[2] == [("look", {"at": value})]


@each_format
def test_a_reply_is_read_a_bounded_number_of_times(name, monkeypatch):
    """A call that never ends would otherwise be read again from each of its many openings."""
    rules, read, failures = rules_of(name), calls_module._read, []

    def counted(*arguments):
        found = read(*arguments)
        failures.append(found is None)
        return found

    monkeypatch.setattr(calls_module, "_read", counted)
    unit = re.sub("lamp.*", "", written(name, ("look", {"at": "lamp"})), flags=re.DOTALL)
    parser = ReplyParser(rules)
    for _ in range(1200):
        assert not parser.ends_a_call(f"{unit}</think>x{rules.call_format.end[-1:]}")
    assert not parser.add("", True).calls and 0 < sum(failures) <= 65 * 17
