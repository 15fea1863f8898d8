"""/v1/responses, through the official client."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.templates import TOOLS, USER

ASKED = {"model": "m", "tools": [{"type": "function"} | tool["function"] for tool in TOOLS]}


def items(response):
    return [
        (item.name, item.arguments) if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]


@pytest.mark.parametrize(
    ("options", "expected", "status"),
    [
        ({}, ["Hm.", "Sure.", ("look_up", "{}"), ("look", "{}")], "completed"),
        ({"parallel_tool_calls": False}, ["Hm.", "Sure.", ("look_up", "{}")], "completed"),
        (
            {"tool_choice": {"type": "function", "name": "look"}, "reasoning": {"effort": "none"}},
            [("look", '{"times": 3}')],
            "completed",
        ),
        ({"max_output_tokens": 4}, ["Hm.", "Sure."], "incomplete"),
    ],
)
async def test_a_stream_builds_the_same_response(client, options, expected, status):
    whole = await client.responses.create(input="Go.", **ASKED, **options)
    stream = await client.responses.create(input="Go.", stream=True, **ASKED, **options)
    events = [event async for event in stream]
    for response in whole, events[-1].response:
        Response.model_validate(response.to_dict())
        assert (items(response), response.status) == (expected, status)
    TypeAdapter(list[ResponseStreamEvent]).validate_python([event.to_dict() for event in events])
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == "".join(e if isinstance(e, str) else e[1] for e in expected)


async def test_an_episode_reads_items_as_the_chat_that_they_stand_for(agent):
    episode, client = agent
    async with client.responses.stream(instructions="Be.", input=[USER], **ASKED) as stream:
        first = await stream.get_final_response()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": call.name}
        for call in first.output[2:]
    ]
    history = [USER, *first.output, *results]
    second = await client.responses.create(instructions="Be.", input=history, **ASKED)
    opening, added = (episode.tokenizer.decode(turn.context) for turn in episode.turns)
    assert opening.endswith("[system] Be.<end>[user] Go.<end><go>") and '"function": {' in opening
    assert added == "[tool] look_up<end>[tool] look<end><go>"
    assert len(episode.output.tokens) == first.usage.output_tokens + second.usage.output_tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "not stored"),
        ({"store": True}, "store"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [3]}, "input"),
        ({"input": []}, "messages"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"temperature": 0.5}, "leave temperature out"),
    ],
)
async def test_what_would_be_ignored_is_refused(agent, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await agent[1].responses.create(**ASKED | {"input": "Go."} | options)
