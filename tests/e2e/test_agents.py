"""Agents with the official client, trained on exactly what the model sampled."""

import json
import random

import pytest
import tokenizers
import torch
import transformers

from tests.conftest import ROOT
from tests.support.models import EOS, random_model, tiny_tokenizer
from tests.support.project import write_rows
from tests.support.templates import with_replies
from tests.support.vision import data_url, noise, save_vl_model

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{{ bos_token }}{{ tools[0].function.name[0] if tools }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}={{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}"
    "{% else %}:{{ m.content }}{% endif %}{% endfor %}{{ '=' if add_generation_prompt }}"
)
AGENTS = """
import asyncio
from openai import AsyncOpenAI

async def say(client, messages, **options):
    reply = await client.chat.completions.create(model="any", messages=messages, **options)
    return reply.choices[0].message

async def talks(row, base_url):
    client, messages = AsyncOpenAI(base_url=base_url, api_key="-"), []
    for text in row["prompt"], "tool", "tool":
        messages.append({"role": "user", "content": text})
        messages.append(await say(client, messages, stop=["z"]))
    summary = [{"role": "user", "content": "rewritten"}]
    options = {"model": "any", "messages": summary, "stream": True, "max_tokens": 3}
    chunks = await client.chat.completions.create(**options)
    pieces = [chunk.choices[0].delta.content async for chunk in chunks]
    return len("".join(pieces) + messages[1].content) % 2

async def misbehaves(row, base_url):
    client = AsyncOpenAI(base_url=base_url, api_key="-")
    messages = [{"role": "user", "content": "hi"}]
    if row["prompt"] != "mute":
        await say(client, messages)
    while row["prompt"] == "endless":
        await say(client, messages)
    if row["prompt"] == "long":
        await say(client, [{"role": "user", "content": "x" * 600}])
    if row["prompt"] == "slow":
        await asyncio.sleep(600)
    if row["prompt"] == "hot":
        await say(client, messages, temperature=2)
    return 1

async def sees(row, base_url):
    client, messages = AsyncOpenAI(base_url=base_url, api_key="-"), []
    for url in row["images"]:
        image = {"type": "image_url", "image_url": {"url": url}}
        messages.append({"role": "user", "content": [image]})
        messages.append(await say(client, messages))
    return len(messages[1].content) % 2

async def swallows(row, base_url):
    client = AsyncOpenAI(base_url=base_url, api_key="-")
    tools = [{"type": "function", "function": {"name": "look"}}]
    try:
        await say(client, [{"role": "user", "content": "hi"}], tools=tools)
    except Exception:
        return 0
"""


@pytest.fixture
def project(project):
    (project.root / "agents.py").write_text(AGENTS)
    (project.root / "chat.jinja").write_text(TEMPLATE)
    del project.settings["reward"]
    project.set({"model.chat_template": "chat.jinja", "agent.workers": 2})
    return project


@pytest.mark.parametrize(
    "settings", [{}, {"sampling.top_k": 20, "trainer.backend": "megatron"}], ids=str
)
def test_turns_are_joined_or_split_and_only_sampled_tokens_are_trained(project, settings):
    project.set({"agent.name": "agents.py:talks", "grpo.max_lag": 0, **settings})
    project.train().finish()

    limit = 1.05 if torch.cuda.is_available() else 1.001
    assert max(row["mismatch/token_mult_prob_error"] for row in project.metrics()) < limit
    rollouts, decode = project.rollouts(), tiny_tokenizer().decode
    assert len(rollouts) == 4 * 2 * 4 and len({tuple(r["tokens"]) for r in rollouts}) == 32
    assert sum(row["tokens/completion"] for row in project.metrics()) == sum(
        turn["length"] for r in rollouts for turn in r["turns"]
    )
    joined = [turn for r in rollouts for turn in r["turns"] if turn["extends"]]
    assert len(joined) > 16
    assert {decode(turn["context"]).removeprefix("</s>") for turn in joined} == {":tool="}
    for r in rollouts:
        *_, last = r["turns"]
        assert (decode(last["context"]), last["extends"]) == ("<s>:rewritten=", False)
        assert len(r["turns"]) == 4 and last["length"] <= 3


def test_an_episode_ends_at_its_limits_and_a_failing_one_is_unscored(project):
    kinds = ["mute", "endless", "long", "slow", "hot", "fine"]
    write_rows(project.root / "train.jsonl", [{"prompt": kind} for kind in kinds])
    project.set({"agent.name": "agents.py:misbehaves", "agent.max_turns": 3, "agent.timeout": 8})
    project.set({"agent.limit_reward": -1, "data.shuffle": False})
    output = project.train("grpo.steps=1", "grpo.prompts_per_step=5").finish()
    assert {(kinds[r["prompt_id"]], r["reward"], len(r["turns"])) for r in project.rollouts()} == {
        ("endless", -1, 3),
        ("long", -1, 1),
        ("slow", -1, 1),
        ("hot", None, 1),
        ("fine", 1, 1),
    }
    assert "leave temperature out" in output and "never called the model for prompt 0" in output


def test_calls_that_cannot_be_parsed_end_the_run_though_the_agent_catches_the_error(project):
    (project.root / "chat.jinja").write_text(TEMPLATE.replace("<tool_call>", "[TOOL_USE]"))
    project.set({"agent.name": "agents.py:swallows"})
    assert "cannot be parsed" in project.train().finish(1).splitlines()[-1]


def test_an_agent_shows_its_rows_images_one_a_turn(project):
    rows = [[data_url(noise(20 + n, 30)), data_url(noise(30, 20 + n))] for n in range(4)]
    write_rows(project.root / "train.jsonl", [{"prompt": "?", "images": urls} for urls in rows])
    folder = save_vl_model(project.root / "vl", "qwen3_vl")
    template = with_replies((folder / "chat_template.jinja").read_text())
    (project.root / "chat.jinja").write_text(template)
    project.set({"model.name": str(folder)})
    project.set({"agent.name": "agents.py:sees", "grpo.max_lag": 0, "grpo.steps": 2})
    project.train().finish()

    limit = 1.05 if torch.cuda.is_available() else 1.001
    assert max(row["mismatch/token_mult_prob_error"] for row in project.metrics()) < limit
    assert {(len(r["turns"]), r["reward"]) for r in project.rollouts()} == {(2, 0), (2, 1)}
    assert any(r["turns"][1]["extends"] for r in project.rollouts())


def tool_user(folder):
    """A model that has learned the form of a tool call, and to answer after its result."""
    pieces = '<tool_call>{"name": "calculate", "arguments": {"expression": "', '"}}</tool_call>'
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken(piece, normalized=False) for piece in pieces])
    model, rng = random_model("qwen3", vocab_size=len(tokenizer)), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(100):
        sums = [(rng.randrange(5), rng.randrange(5)) for _ in range(16)]
        texts = [f"c:{a}+{b}={pieces[0]}{a}+{b}{pieces[1]}</s>:{a + b}={a + b}" for a, b in sums]
        ids = torch.tensor([[*row, EOS] for row in tokenizer(texts).input_ids])
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_the_calculator_example_calls_its_tool_whose_output_carries_no_loss(project):
    tokenizer = tool_user(project.root / "model")
    rows = [{"prompt": f"{a}+{b}", "answer": a + b} for a in range(3) for b in range(3)]
    write_rows(project.root / "train.jsonl", rows)
    project.set({"model.name": "./model", "trainer.lr": 1e-5, "grpo.max_lag": 0})
    project.set({"agent.name": f"{ROOT}/examples/calculator/agent.py:solve"})
    project.train().finish()

    right = [r for r in project.rollouts() if r["reward"] == 1 and len(r["turns"]) == 2]
    assert len(right) > 16, json.dumps(project.rollouts()[0])
    for r in right:
        call, answer = r["turns"]
        assert answer["extends"] and tokenizer.decode(answer["context"])[::2] == ":="
        assert len(r["logprobs"]) == call["length"] + answer["length"] == 6 + 2
