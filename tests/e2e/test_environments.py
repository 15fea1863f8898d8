"""Several environments in one run, through every command that reads them."""

import json
from collections import Counter

import pytest

from paceline import Client
from paceline.errors import PacelineError
from tests.support.models import VOCABULARY
from tests.support.project import wait_until, write_rows

pytestmark = pytest.mark.slow

CODE = """
import asyncio
from openai import AsyncOpenAI

def first_two(completions, answer, **columns):
    return [float(number < 2) for number in answer]

async def talks(row, base_url):
    await asyncio.sleep(0.2)
    client = AsyncOpenAI(base_url=base_url, api_key="-")
    messages = [{"role": "user", "content": row["prompt"]}]
    reply = await client.chat.completions.create(model="any", messages=messages)
    return 5 + len(reply.choices[0].message.content) % 2
"""
STOPS = list("0123456789")


def test_a_reward_and_a_slow_agent_share_a_run_by_their_weights_across_a_resume(project):
    (project.root / "own.py").write_text(CODE)
    sums = [{"prompt": f"{n}+0", "answer": n, "data_source": f"set/{n % 2}"} for n in range(6)]
    write_rows(project.root / "sums.jsonl", sums)
    del project.settings["data"], project.settings["reward"]
    project.set({
        "environments": [
            {
                "name": "sums",
                "weight": 3,
                "data": {"train": "sums.jsonl", "eval": "sums.jsonl", "drop_solved_at": 1},
                "reward": "own.py:first_two",
                "sampling": {"stop": STOPS},
            },
            {
                "name": "talk",
                "data": {"train": "train.jsonl"},
                "agent": {"name": "own.py:talks"},
                "sampling": {"max_new_tokens": 3},
            },
        ],
        "eval": {"temperature": 0, "max_new_tokens": 2},
        "grpo": {"epochs": 0.25, "prompts_per_step": 4, "group_size": 4},
    })  # fmt: skip
    shown = project.start("data", project.path, "--limit", 1).finish().splitlines()
    assert [json.loads(line)["environment"] for line in shown] == ["sums", "talk"]
    checked = project.start("check", project.path).finish()
    assert "sums has 6 prompts, 6 held out; talk has 12 prompts, 0 held out; the epochs" in checked
    project.train().finish()
    assert project.step == 3

    # It cannot end before a replica joins, so there is time to submit.
    project.folder.address.unlink()
    trainer = project.trainer("run.resume=true", "grpo.epochs=null", "grpo.steps=8")
    with Client(project.address) as client:
        wait_until(lambda: client.status().state == "running", "the trainer")
        with pytest.raises(PacelineError, match="'environment' must be one of sums, talk"):
            client.submit([{"prompt": "1"}])
        rows = [{"environment": name, "prompt": "9", "answer": 9} for name in ("talk", "sums")]
        assert client.submit(rows * 2) == [12, 6, 13, 7]
    project.replica()
    trainer.finish()

    rollouts, metrics = project.rollouts(), project.metrics()
    trained = Counter((r["environment"], r["epoch"], r["prompt_id"]) for r in rollouts)
    assert set(trained.values()) == {4}
    assert Counter(name for name, _, _ in trained) == {"sums": 21 + 2, "talk": 7 + 2}
    # A prompt may be drawn for its next epoch before it is known to be solved.
    solved = [epoch for name, epoch, row in trained if name == "sums" and row < 2]
    assert max(solved) <= 1 and metrics[-1]["prompts/solved"] >= 4
    for r in rollouts:
        if r["environment"] == "talk":
            assert r["reward"] >= 5 and len(r["tokens"]) <= 3
        else:
            *before, last = ({*VOCABULARY[token]} & {*STOPS} for token in r["tokens"])
            assert r["reward"] == (r["prompt_id"] < 2) and not any(before)
            assert not last or (r["finish_reason"] == "stop" and last <= {*r["completion"]})
    for row in metrics[1:]:
        own = [
            r["reward"] for r in rollouts if (r["step"], r["environment"]) == (row["step"], "sums")
        ]
        assert row.get("env/sums/reward/mean") == (sum(own) / len(own) if own else None)

    scores = json.loads(project.start("eval", project.folder.root).finish())
    assert scores == {name: metrics[-1][name] for name in scores}
    assert scores["eval/env/sums/reward"] == scores["eval/source/set/1/reward"] == 1 / 3
    assert scores["eval/length"] <= 2 and "eval/env/talk/reward" not in scores
