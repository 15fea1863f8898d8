"""Thinking and tools in /v1/chat/completions, through the official client."""

import json

import openai
import pytest

from tests.rollout_svc.openai.conftest import ARGUMENTS, CALL, SECOND_CALL, THINKING
from tests.support.scripted import TURNS
from tests.support.templates import SHOWS_TOOLS, TOOLS, USER

NO_THINKING = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
LOOK = {"tool_choice": {"type": "function", "function": {"name": "look"}}}
FIRST, SECOND, NAMED = ("look_up", {}), ("look", {}), ("look", {"times": 3})


async def ask(client, messages=(USER,), is_streamed=False, **options):
    options = {"model": "m", "messages": messages, "tools": TOOLS} | options
    if not is_streamed:
        return await client.chat.completions.create(**options)
    options["stream_options"] = {"include_usage": True}
    async with client.chat.completions.stream(**options) as stream:
        return (await stream.until_done()).current_completion_snapshot


def parts(reply):
    message = reply.choices[0].message
    functions = [call.function for call in message.tool_calls or ()]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    return getattr(message, "reasoning_content", None), message.content or "", calls


CASES = [
    ({}, ("Hm.", "Sure.", [FIRST, SECOND]), [*THINKING, "Sure.", *CALL, SECOND_CALL, "<end>"]),
    ({"parallel_tool_calls": False}, ("Hm.", "Sure.", [FIRST]), [*THINKING, "Sure.", *CALL]),
    (
        {"tool_choice": "required"},
        ("Hm.", "", [FIRST, SECOND]),
        [*THINKING, *CALL[1:], SECOND_CALL, "<end>"],
    ),
    (LOOK, ("Hm.", "", [NAMED]), [*THINKING, ARGUMENTS, CALL[-1]]),
    (LOOK | NO_THINKING, (None, "", [NAMED]), [ARGUMENTS, CALL[-1]]),
    (LOOK | {"max_tokens": 2}, ("Hm.", "", []), THINKING[:2]),
    (LOOK | {"max_tokens": 3}, ("Hm.", "", []), THINKING),
    ({"reasoning_effort": "none", "max_tokens": 1}, (None, "Sure.", []), ["Sure."]),
]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(("options", "expected", "sampled"), CASES)
async def test_a_reply_has_the_parts_that_were_asked_for(
    client, options, expected, sampled, is_streamed
):
    reply = await ask(client, is_streamed=is_streamed, **options)
    assert parts(reply) == expected and reply.usage.completion_tokens == len(sampled)
    assert reply.choices[0].finish_reason == ("tool_calls" if expected[2] else "length")


@pytest.mark.parametrize(("options", "expected", "sampled"), CASES)
async def test_an_episode_is_trained_on_what_it_sampled_alone(agent, options, expected, sampled):
    (episode, client), tokenizer = agent, agent[0].tokenizer
    reply = await ask(client, **options)
    completion = episode.completion()
    assert parts(reply) == expected
    assert tokenizer.convert_ids_to_tokens(completion.tokens.tolist()) == sampled
    ((tokens, positions),) = completion.sequences(None)
    assert tokens[positions[:-1] + 1].tolist() == completion.tokens[:-1].tolist()
    assert len(tokens) + 1 == reply.usage.total_tokens


@pytest.mark.parametrize("options", [{}, {"parallel_tool_calls": False}, LOOK])
async def test_a_reply_that_is_sent_back_keeps_its_own_tokens(agent, options):
    (episode, client), messages = agent, [USER]
    for _ in range(3):
        messages.append((await ask(client, messages, **options)).choices[0].message)
        messages.append({"role": "tool", "content": "A lamp."})
    ((tokens, _),) = episode.completion().sequences(None)
    text = episode.tokenizer.decode(tokens)
    assert text.count("<go><think>Hm.</think>") == 3
    assert text.count("</tool_call><end>[tool] A lamp.<end>") == 2


@pytest.mark.parametrize(("edited", "change"), [(0, "Go. "), (1, "Sure!")])
async def test_an_edited_history_starts_a_new_sequence(agent, edited, change):
    episode, client = agent
    messages = [dict(USER), (await ask(client)).choices[0].message.model_dump(), USER]
    messages[edited]["content"] = change
    await ask(client, messages)
    assert not episode.turns[1].extends and change in episode.tokenizer.decode(
        episode.turns[1].context
    )


async def test_a_template_with_no_field_for_reasoning_gets_it_in_the_content(agent):
    episode, client = agent
    episode.tokenizer.chat_template = TURNS.replace("[{{ m.role }}] ", "<go>")
    first = await ask(client, tools=None, max_tokens=4)
    await ask(client, [USER, first.choices[0].message, USER], tools=None)
    assert episode.tokenizer.decode(episode.turns[1].context) == "<end><go>Go.<end><go>"


async def test_thinking_that_the_prompt_opens_holds_no_call(client, model):
    continued = [USER, {"role": "assistant", "content": "<think>So Sure."}]
    assert parts(await ask(client, continued)) == ("".join([*CALL, SECOND_CALL]), "", [])
    model.tokenizer.chat_template = SHOWS_TOOLS + TURNS + "<think>"
    assert parts(await ask(client))[0] == "Hm."


async def test_the_effort_reaches_a_template_that_reads_it(client):
    plain, high = await ask(client), await ask(client, reasoning_effort="high")
    assert high.usage.prompt_tokens == plain.usage.prompt_tokens + len("high")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"chat_template_kwargs": {"enable_thinkin": False}}, "not read by the chat template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot be set"),
        ({"tool_choice": "required", "tools": []}, "tools lacks"),
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "tools lacks"),
        ({"reasoning_effort": "high"}, "reads neither"),
    ],
)
async def test_a_setting_that_cannot_apply_is_refused(client, model, body, cause):
    model.tokenizer.chat_template = SHOWS_TOOLS + TURNS
    with pytest.raises(openai.BadRequestError, match=cause):
        await ask(client, extra_body=body)
