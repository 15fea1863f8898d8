"""Tools and reasoning on their way to a chat template, and calls on their way back."""

import asyncio
import io
import json

import httpx
import pytest

from paceline.cli.completions import write_rows
from paceline.data import Rows
from paceline.errors import PacelineError
from paceline.models import chat
from paceline.net import http
from paceline.rewards.errors import FatalRewardError
from rollout_svc.envs.episodes import EpisodeBackend, EpisodeServer
from rollout_svc.inference import AsyncModel, Sampling
from rollout_svc.openai.app import App
from rollout_svc.openai.backend import Backend
from rollout_svc.openai.call_format import check_call_format
from rollout_svc.openai.requests import ChatRequest
from rollout_svc.openai.tools import ToolParser
from tests.support.scripted import TURNS, byte_tokenizer, save_scripted_model

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
USER = {"role": "user", "content": "Go."}
SHOWS = "{{ tools | tojson if tools }}"
XML = "<tool_call>\n<function=NAME>\n<parameter=KEY>"


def bare(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def tagged(name, **arguments):
    return f"<tool_call>\n{bare(name, **arguments)}\n</tool_call>"


RASH, REAL = tagged("discard"), tagged("look")


@pytest.mark.parametrize(
    ("is_thinking", "thinking", "calls", "names"),
    [
        (False, f"<think>Maybe {RASH}, or not.</think>", f"\n{REAL}", ["look"]),
        (False, "<think>I need a <tool_call> tag.</think>", f"{REAL}\n{REAL}", ["look"] * 2),
        (False, f"[THINK]{RASH}[/THINK]Sure.", REAL, ["look"]),
        (False, f"<think>{RASH}</think> No need.\n", "", []),
        (False, f"<think>Maybe {RASH}", "", []),
        (True, f"Maybe {RASH}", "", []),
        (True, bare("discard"), "", []),
        (True, f"Maybe {RASH}</think>", REAL, ["look"]),
        (False, f"Unopened {RASH} <tool_call></think>", REAL, ["look"]),
        (False, "<think>Hm.</think>", f"\n\n{bare('look')}", ["look"]),
        (False, "", f"<|python_tag|>{bare('look')}", ["look"]),
        (False, "", tagged("look", at="</think> <think> </tool_call>"), ["look"]),
        (False, "", bare("look", at="<think> <tool_call>"), ["look"]),
        (False, f"<|START_THINKING|>{bare('discard')}<|END_THINKING|>", REAL, ["look"]),
    ],
)
def test_only_calls_outside_thinking_count_in_any_split(is_thinking, thinking, calls, names):
    text = thinking + calls
    for pieces in list(text), *([text[:at], text[at:]] for at in range(len(text))):
        parser = ToolParser(is_thinking)
        passed = "".join(map(parser.add, pieces))
        rest, found = parser.finish()
        assert (passed + rest, [call["function"]["name"] for call in found]) == (thinking, names)


def test_thinking_is_streamed_as_it_comes():
    assert ToolParser().add("<think>Hm.</think> So {1, 2}") == "<think>Hm.</think> So {1, 2}"


def asking(words):
    return SHOWS + "{% raw %}" + words + "{% endraw %}" + TURNS


def writing(call):
    call = call.replace("NAME", "{{ c.function.name }}").replace("BOTH", "{{ c.function|tojson }}")
    call = call.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
    calls = "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return SHOWS + TURNS.replace("<end>", calls + "<end>")


@pytest.mark.parametrize(
    "template",
    [
        asking(""),
        asking("Put the JSON of a call in <tool_call></tool_call>."),
        asking('Respond in the format {"name": its name, "parameters": its arguments}.'),
        writing("<tool_call>\nBOTH\n</tool_call>"),
        writing("BOTH"),
        writing("<|python_tag|>BOTH<|eom_id|>"),
    ],
)
def test_a_template_for_json_calls_is_taken(template):
    check_call_format(byte_tokenizer(template))


@pytest.mark.parametrize(
    "template",
    [
        asking(XML),
        asking("<tool_call>{function-name}\n<arg_key>{key}</arg_key>"),
        asking("Begin with [TOOL_CALLS]."),
        asking("Answer with [name(key=value)]."),
        asking('Answer with [{"name": its name, "arguments": its arguments}].'),
        writing("[TOOL_CALLS][BOTH]"),
        writing("<tool_call>[BOTH]</tool_call>"),
        writing("<tool_call>NAME ARGUMENTS</tool_call>"),
        writing(" to=functions.NAME<|message|>ARGUMENTS"),
        writing("I will run NAME on ARGUMENTS"),
    ],
)
def test_a_template_for_other_calls_is_refused(template):
    with pytest.raises(chat.ToolsError, match="cannot be parsed"):
        check_call_format(byte_tokenizer(template))


def test_with_a_silent_template_the_vocabulary_tells_the_format():
    with pytest.raises(chat.ToolsError, match="tool_call_start"):
        check_call_format(byte_tokenizer(asking(""), special=["<|tool_call_start|>"]))


def test_a_template_that_only_mentions_tools_is_refused():
    with pytest.raises(chat.ToolsError, match="does not show tools"):
        chat.render(byte_tokenizer("{# tools #}" + TURNS), [USER], TOOLS)


@pytest.mark.parametrize("given", chat.REASONING_FIELDS)
@pytest.mark.parametrize("read", ["m.reasoning_content", "m['thinking']", "m.get('reasoning', '')"])
def test_earlier_reasoning_reaches_the_template_under_its_own_name(given, read):
    tokenizer = byte_tokenizer(TURNS.replace("<end>", "({{ " + read + " }})"))
    messages = [USER, {"role": "assistant", "content": "Left.", given: "A light."}, USER]
    sent = ChatRequest(model="m", messages=messages).messages
    for shown in messages, [message.for_template() for message in sent]:
        assert "Left.(A light.)" in chat.render(tokenizer, shown)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    pieces = ["Maybe ", "<tool_call>", bare("discard"), "</tool_call>"]
    folder = tmp_path_factory.mktemp("scripted")
    save_scripted_model(folder, pieces, special=["<tool_call>", "</tool_call>"])
    with AsyncModel(folder, engine="transformers") as model:
        yield model


@pytest.fixture
def model(loaded):
    loaded.tokenizer.chat_template = SHOWS + TURNS
    return loaded


async def post(url, **body):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        body = {"model": "m", "messages": [USER], "tools": TOOLS} | body
        return await client.post(f"{url}/chat/completions", json=body)


async def ask(model, **body):
    listener, url = http.listen("127.0.0.1", 0)
    async with http.serving(App(lambda _: Backend(model.generator, "m"), None, 1), listener, 1):
        return await post(f"{url}/v1", **body)


async def test_a_call_in_special_tags_is_served(model):
    assert (await ask(model)).json()["choices"][0]["finish_reason"] == "tool_calls"


async def test_thinking_that_the_template_opens_holds_no_call(model):
    model.tokenizer.chat_template += "<think>\n"
    backend, request = Backend(model.generator, "m"), ChatRequest(model="m", messages=[USER])
    assert backend.is_thinking(request, backend.prepare(request)[0][0])


async def test_thinking_that_a_continued_message_opens_holds_no_call(model):
    messages = [USER, {"role": "assistant", "content": "<think>So<go>"}]
    assert (await ask(model, messages=messages)).json()["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("template", "cause"), [(asking(XML), "cannot be parsed"), (TURNS, "does not show tools")]
)
async def test_an_agent_that_swallows_the_refusal_gets_no_score(model, template, cause):
    model.tokenizer.chat_template, server = template, EpisodeServer()
    episode = EpisodeBackend(model.generator, Sampling(max_tokens=8), 0, 16)
    with pytest.raises(FatalRewardError, match=cause):
        async with server.serving([episode]):
            await post(episode.url, tools=None)
            assert (await post(episode.url)).status_code == 400
    await server.close()


def generated(model, *rows):
    out, sampling = io.StringIO(), Sampling(max_tokens=8)
    failed = asyncio.run(write_rows(model, Rows("in", rows), sampling, False, 1, out))
    return failed, [json.loads(line) for line in out.getvalue().splitlines()]


def test_generate_shows_a_rows_tools(model):
    model.tokenizer.chat_template = TURNS + "{{ '<tool_call>' if tools }}"
    lines = generated(model, {"prompt": "a"}, {"prompt": "a", "tools": TOOLS})[1]
    assert [line["completion"].startswith("Maybe") for line in lines] == [True, False]


def test_generate_refuses_tools_that_would_not_be_shown(model):
    model.tokenizer.chat_template = TURNS
    with pytest.raises(PacelineError, match=r"tools column.*does not show tools"):
        generated(model, {"prompt": "a"}, {"prompt": "a", "tools": TOOLS})


def test_a_rows_own_columns_never_pass_for_results(model):
    own = {"completion": "old", "error": "none"}
    failed, (good, bad) = generated(model, {"prompt": "a"} | own, {"prompt": "a" * 3000} | own)
    assert failed == 1 and "error" not in good and "completion" not in bad
    assert (bad["input_completion"], good["input_error"]) == ("old", "none")
