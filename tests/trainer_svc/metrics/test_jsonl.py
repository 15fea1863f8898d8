import asyncio
import json
import threading
from dataclasses import replace

import pytest

from paceline.errors import PacelineError
from paceline.run_folder import RunFolder, read_jsonl
from paceline.types import Group
from refit.sender import Report
from tests.support.groups import completion, group
from trainer_svc.batch import Batch
from trainer_svc.fleet.fleet import Fleet
from trainer_svc.metrics.jsonl import RolloutStats, RunRecorder, rollout_rows, truncate_records
from trainer_svc.metrics.timeline import Timeline


async def test_every_follower_gets_each_row_as_it_is_written_until_the_end(tmp_path):
    truncate_records(folder := RunFolder(tmp_path), None)
    recorder = RunRecorder(folder, Fleet(), Timeline(), [], {"step": 0}, None)
    followers = recorder.follow(), recorder.follow()
    waiting = asyncio.gather(*map(anext, followers))
    recorder.log(Report(0, 0), asyncio.sleep(0, {"eval/reward": 0.5}))
    assert await waiting == [{"step": 0, "eval/reward": 0.5}] * 2
    waiting = asyncio.gather(*(anext(follower, "end") for follower in followers))
    asyncio.get_running_loop().call_soon(recorder.close)
    assert await waiting == ["end"] * 2


def test_a_rollout_has_its_environment_answer_advantage_messages_and_logged_text():
    messages = [{"role": "tool", "content": "4"}]
    episode = replace(completion([5]), messages_json=json.dumps(messages), extra={"why": "right"})
    plain = group([1], [completion([6], None)])
    prompt = replace(plain.prompt, environment="sums", row={"prompt": "2+2", "answer": [4]})
    groups = [Group(prompt, [episode, completion([7])]), plain]
    rows = list(rollout_rows(3, groups, [[0.5, -0.5], [None]]))
    keys = "environment", "answer", "advantage", "messages", "extra"
    assert [[row[key] for key in keys if key in row] for row in rows] == [
        ["sums", [4], 0.5, messages, {"why": "right"}],
        ["sums", [4], -0.5],
        ["default", None, None],
    ]


async def finish_step(recorder, one):
    outcomes = dict.fromkeys(["filtered", "skipped", "failed", "solved"], 0)
    await recorder.finish_step(Batch(1, [one]), {}, RolloutStats([], 0, outcomes))


async def test_a_step_does_not_wait_for_its_rollouts_to_be_written_but_a_flush_does(tmp_path):
    truncate_records(folder := RunFolder(tmp_path), None)
    recorder, has_ended = RunRecorder(folder, Fleet(), Timeline(), [], {}, None), threading.Event()

    class SlowRow(dict):
        def __getitem__(self, key):
            return has_ended.wait(30)

    one = group([1], [completion([5])])
    await finish_step(recorder, replace(one, prompt=replace(one.prompt, row=SlowRow())))
    has_ended.set()
    await recorder.flush()
    assert [row["prompt"] for row in read_jsonl(folder.rollouts)] == [True]


async def test_a_failure_to_write_rollouts_reaches_the_next_step(tmp_path):
    (folder := RunFolder(tmp_path)).rollouts.mkdir()
    recorder = RunRecorder(folder, Fleet(), Timeline(), [], {}, None)
    await finish_step(recorder, one := group([1], [completion([5])]))
    with pytest.raises(PacelineError, match=r"rollouts\.jsonl"):
        await finish_step(recorder, one)
