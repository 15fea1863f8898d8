"""Which format a chat template gets, or that it is refused."""

import importlib.util
from pathlib import Path

import pytest

from paceline.models import chat
from paceline.models.template import variables_of
from paceline.thinking import open_thinking_tag
from rollout_svc.openai.parsing.detect import call_format_of, describe_tool_calls
from rollout_svc.openai.parsing.reply import ReplyRules
from tests.support.scripted import TURNS, byte_tokenizer
from tests.support.templates import ARGUMENTS, SHOWS_TOOLS, TOOLS, USER, calling, parsed, writing


def asking(words):
    return SHOWS_TOOLS + "{% raw %}" + words + "{% endraw %}" + TURNS


@pytest.mark.parametrize(
    ("template", "special", "start"),
    [
        (asking(""), [], "<tool_call>\n{"),
        (asking("Put the JSON of a call in <tool_call></tool_call>."), [], "<tool_call>\n{"),
        (asking('Respond as {"name": its name, "parameters": its own}.'), [], "<tool_call>\n{"),
        (asking("<tool_call>\n<function=NAME>\n<parameter=KEY>"), [], "<tool_call>\n<function="),
        (asking("<tool_call>{function-name}\n<arg_key>{key}</arg_key>"), [], "<tool_call>NAME"),
        (asking(""), ["<|tool_call_start|>"], "<|tool_call_start|>"),
        (writing("<|python_tag|>BOTH<|eom_id|>"), [], '{"name"'),
    ],
)
def test_the_template_or_else_the_vocabulary_tells_the_format(template, special, start):
    assert call_format_of(byte_tokenizer(template, special=special)).example.startswith(start)


@pytest.mark.parametrize(
    ("template", "special"),
    [
        (asking("Begin with [TOOL_CALLS]."), []),
        (asking("Answer with [name(key=value)]."), []),
        (asking('Answer with [{"name": its name, "arguments": its arguments}].'), []),
        (asking(""), ["<|tool_use|>"]),
        (writing("<tool_call>[BOTH]</tool_call>"), []),
        (writing("<tool_call>NAME JSON</tool_call>"), []),
        (writing("I will run NAME on JSON"), []),
    ],
)
def test_a_template_for_other_calls_is_refused(template, special):
    tokenizer = byte_tokenizer(template, special=special)
    with pytest.raises(chat.ToolsError, match="cannot be parsed"):
        call_format_of(tokenizer)
    assert "will be refused" in describe_tool_calls(tokenizer)


REAL = """
    qwen2_5 qwen3 qwen3_vl qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_coder qwen3_coder_v2 llama3_1
    llama3_2 gptoss gemma4 gemma4_v10 glm4moe glm4_7 glm5 nemotron_3_nano nemotron_3_ultra
    olmo3_instruct lfm2_v2 lfm2_2_5_v3 mistral_medium_3_5 deepseekv4_1_flash
""".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_call_parses_back_from_a_published_template(name):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("it reads the chat templates that TRL ships")
    path = Path(trl.origin).with_name("chat_templates") / f"{name}.jinja"
    tokenizer = byte_tokenizer(path.read_text("utf-8"))
    tokenizer.bos_token = "<go>"
    kwargs = dict.fromkeys(variables_of(tokenizer.chat_template) & {"enable_thinking"}, True)
    prompt = chat.render(tokenizer, [USER], TOOLS, kwargs)
    messages = [USER, calling(("look", ARGUMENTS), reasoning_content="Hm.", thinking="Hm.")]
    whole = tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False, **kwargs)
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).removesuffix("<|eot_id|>")
    form = call_format_of(tokenizer)
    reasoning, content, calls = parsed(reply, ReplyRules(open_thinking_tag(prompt), form, TOOLS))
    assert calls == [("look", ARGUMENTS)] and "Hm." not in content
    assert reasoning == ("Hm." if "Hm." in reply else "")
    assert form.example.replace("NAME", "look") in reply
