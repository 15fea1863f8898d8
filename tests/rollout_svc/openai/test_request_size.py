"""A request's cost is bounded, whatever its lists and objects hold."""

import json

import pytest
from pydantic import ValidationError

from paceline.errors import PacelineError
from rollout_svc.openai.requests import ChatRequest, CompletionRequest

USER = {"role": "user", "content": "a"}


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


def keys(count):
    return {f"k{number}": [] for number in range(count)}


def parse(body):
    kind, base = (
        (CompletionRequest, {}) if "prompt" in body else (ChatRequest, {"messages": [USER]})
    )
    return kind.parse(json.dumps({"model": "m"} | base | body).encode())


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [None] * 600_000},
        {"prompt": [[0.5] * 1000] * 100},
        {"stop": [1] * 1000},
        {"tools": [1] * 1000},
        {"messages": [{}] * 1000},
        {"messages": [USER] * 5000},
        {"messages": [{"role": "user", "content": [{}] * 1000}]},
        {"messages": [{"role": "user", "content": [{"type": "text"} | keys(1000)]}]},
        {"messages": [{"role": "assistant", "tool_calls": [{}] * 1000}]},
        {"logit_bias": keys(1000)},
        {"stream_options": keys(1000)},
        keys(1000),
    ],
)
def test_many_bad_items_make_few_errors(body):
    with pytest.raises(ValidationError) as caught:
        parse(body)
    assert caught.value.error_count() <= 4


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [[]] * 200_000},
        {"prompt": [""] * 200_000},
        {"prompt": [1] * 1_100_000},
        {"metadata": keys(100_000)},
        {"tools": [{"a": [1] * 200_000}]},
        {"tools": [{"a": json.loads("[" * 100 + "]" * 100)}]},
        calling("[" * 100 + "]" * 100),
        calling(*[json.dumps([[]] * 50_000)] * 3),
    ],
)
def test_too_many_or_too_deep_values_are_refused_unparsed(body):
    with pytest.raises(PacelineError, match="over"):
        parse(body)


def test_what_a_string_holds_is_not_counted():
    text = '\\"[{,\\' * 200_000
    assert parse({"prompt": text}).prompt == text


def test_a_long_prompt_of_token_ids_is_taken():
    assert len(parse({"prompt": [7] * 600_000}).prompt) == 600_000
