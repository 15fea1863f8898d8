"""Tools, reasoning and variables on their way to a chat template."""

import asyncio
import copy
import io
import json
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from paceline.cli.completions import write_rows
from paceline.data import Rows
from paceline.errors import PacelineError
from paceline.models import chat
from paceline.rewards.errors import FatalRewardError
from rollout_svc.envs.episodes import EpisodeBackend, EpisodeServer
from rollout_svc.inference import Sampling
from rollout_svc.openai.backend import Backend
from rollout_svc.openai.rendering import render
from rollout_svc.openai.requests import ChatRequest
from tests.support.scripted import TURNS, byte_tokenizer
from tests.support.templates import SHOWS_TOOLS, USER, calling, writing

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]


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


def rendered(template, message, special=()):
    spec = SimpleNamespace(
        tokenizer=byte_tokenizer(template, special=special), chat_template_kwargs={}
    )
    request = ChatRequest(model="m", messages=[USER, message, USER], tools=TOOLS)
    return render(spec, request, [message.for_template() for message in request.messages])


def test_a_call_is_reshaped_for_a_template_that_rejects_it():
    message = calling(("look", '{"a": 1}'), content="Wait.", reasoning_content="Hm.")
    assert 'is {"a": 1}' in rendered(writing("{{ 'is ' + c.function.arguments }}"), message)
    takes_one = "{{ raise_exception('not both') if m.content and m.reasoning_content }}"
    assert "<think>\nHm.\nWait.\n</think>" in rendered(writing(takes_one), message)


@pytest.mark.parametrize(
    ("tag", "rest"),
    [
        ("<tool_call>", '\n{"name": "look", "arguments": {"a": "b"}}\n</tool_call>'),
        ("<|tool_call_start|>", '[look(a="b")]<|tool_call_end|>'),
    ],
)
def test_a_template_with_no_field_for_calls_gets_them_in_the_content(tag, rest):
    message = calling(("look", '{"a": "b"}'), content="Wait.")
    assert f"Wait.{tag}{rest}<end>" in rendered(SHOWS_TOOLS + TURNS, message, [tag])


async def test_a_calls_variables_replace_those_of_the_model(model):
    spec = replace(model.generator.spec, chat_template_kwargs={"enable_thinking": False})
    other = copy.copy(model)
    other.generator = replace(model.generator, spec=spec)
    for kwargs, first in (None, "Sure."), ({"enable_thinking": True}, "<think>"):
        assert (
            await other.generate("Go.", max_tokens=1, chat_template_kwargs=kwargs)
        ).text == first
        request = ChatRequest(model="m", messages=[USER], chat_template_kwargs=kwargs)
        (job,) = Backend(other.generator, "m").prepare(request)
        assert job.text.endswith("</think>") == (first == "Sure.")
    with pytest.raises(PacelineError, match="raw"):
        await model.generate("Go.", raw=True, chat_template_kwargs={"enable_thinking": True})


async def post(url, **body):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        body = {"model": "m", "messages": [USER], "tools": TOOLS} | body
        return await client.post(f"{url}/chat/completions", json=body)


@pytest.mark.parametrize(
    ("template", "cause"),
    [(writing("Run NAME on JSON"), "cannot be parsed"), (TURNS, "does not show tools")],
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
    assert [line["completion"].startswith("<think>") for line in lines] == [True, False]


def test_generate_refuses_tools_that_would_not_be_shown(model):
    model.tokenizer.chat_template = TURNS
    with pytest.raises(PacelineError, match=r"tools column.*does not show tools"):
        generated(model, {"prompt": "a"}, {"prompt": "a", "tools": TOOLS})


def test_a_rows_own_columns_never_pass_for_results(model):
    own = {"completion": "old", "error": "none"}
    failed, (good, bad) = generated(model, {"prompt": "a"} | own, {"prompt": "a" * 3000} | own)
    assert failed == 1 and "error" not in good and "completion" not in bad
    assert (bad["input_completion"], good["input_error"]) == ("old", "none")
