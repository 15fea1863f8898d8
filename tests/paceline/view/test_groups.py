import json
import tracemalloc

import hypothesis
import pytest
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline.view import index as indexing
from paceline.view.groups import PAGE_SIZE, GroupKey, Query, find_groups, read_group
from paceline.view.index import Index
from paceline.view.rollouts import parse, skim, turns
from tests.conftest import ROOT
from tests.paceline.view.runs import HOSTILE, write_steps
from trainer_svc.metrics.jsonl import truncate_records


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(indexing, "BLOCK_BYTES", 3000)  # Many groups span two.


def find(index, **query):
    index.refresh()
    while index.advance():
        pass
    return find_groups(index, Query(**query))


def keys(found):
    return [f"{g['step']}.{g['environment']}.{g['prompt_id']}" for g in found["groups"]]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"first": 3}, "3.sums.0 3.sums.1 3.sums.2 3.tools.0"),
        ({"environment": "tools", "last": 2}, "2.tools.0 1.tools.0"),
        ({"environment": "sums", "prompt_id": 0, "order": "oldest"}, "1.sums.0 2.sums.0 3.sums.0"),
        ({"low": 0.75, "order": "highest"}, "3.sums.1 2.sums.2 3.sums.0 2.sums.1 1.sums.2"),
        ({"high": 0}, "3.sums.2"),
        ({"first": 3, "order": "lowest"}, "3.sums.2 3.sums.0 3.sums.1 3.tools.0"),
        ({"last": 1, "order": "spread"}, "1.sums.1 1.sums.0 1.sums.2 1.tools.0"),
        ({"search": "TRY 2.1.3!"}, "2.sums.1"),
        ({"search": "7002", "last": 2}, "2.sums.2 1.sums.2"),
        ({"search": "sum 1", "last": 1}, "1.sums.1"),
        ({"search": "snow on day 2"}, "2.tools.0"),
        ({"search": '"oslo"', "last": 1}, "1.tools.0"),
        ({"search": "\\boxed{é}", "last": 1}, "1.tools.0"),
        ({"search": "%"}, ""),
        ({"search": "logprobs"}, ""),
    ],
    ids=str,
)
def test_groups_are_filtered_and_ordered(tmp_path, query, expected):
    found = find(Index(write_steps(tmp_path, [1, 2, 3]).rollouts), **query)
    assert keys(found) == expected.split()
    assert all(query.get("search", "").lower() in g["excerpt"].lower() for g in found["groups"])


def test_pages_hold_each_group_once_and_a_prompt_has_a_curve(tmp_path):
    index = Index(write_steps(tmp_path, range(1, 21)).rollouts)
    first, second = find(index), find(index, page=2)
    assert (len(first["groups"]), first["has_more"], second["has_more"]) == (PAGE_SIZE, True, False)
    assert len({*keys(first), *keys(second)}) == first["total"] == 80
    ((_, points),) = find(index, environment="sums", prompt_id=1)["trend"]["lines"]
    assert [point[2:] for point in points] == [(n, (n + 1) % 5 / 4) for n in range(1, 21)]


@pytest.mark.parametrize(
    ("query", "step"), [({}, 60), ({"last": 30}, 30), ({"order": "oldest"}, 1)]
)
def test_the_first_answer_reads_only_the_part_that_it_is_about(tmp_path, monkeypatch, query, step):
    monkeypatch.setattr(indexing, "BLOCK_BYTES", 20_000)
    found = find_groups(Index(write_steps(tmp_path, range(1, 61)).rollouts), Query(**query))
    assert found["groups"][0]["step"] == step and found["progress"] < 0.2


def test_a_link_to_an_episode_opens_it_whole_before_the_rest_is_read(tmp_path):
    index = Index(write_steps(tmp_path, range(1, 31)).rollouts)
    group = read_group(index, GroupKey(step=9, environment="tools", prompt_id=0, epoch=9))
    assert index.progress < 0.1 and group["answer"] == HOSTILE
    episode, _ = group["rollouts"]
    assert [tuple(turn.values()) for turn in episode["messages"]] == [
        ("user", HOSTILE),
        ("assistant", '{"city": "Oslo"}'),
        ("tool", "Snow on day 9."),
        ("assistant", HOSTILE),
    ]
    assert (episode["tokens"], episode["lag"], episode["extra"]) == (1, 8, {HOSTILE: HOSTILE})


def test_a_prompts_images_and_tool_calls_are_shown_as_text():
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Hi"}]
    call = {"type": "function", "function": {"name": "é"}}
    chat = [{"role": "user", "content": parts}, {"role": "assistant", "tool_calls": [call]}]
    assert [turn["text"] for turn in turns(chat)] == ["[image]\nHi", '{"name": "é"}']


def test_a_file_that_grows_by_any_bytes_gives_the_same_groups(tmp_path):
    whole = write_steps(tmp_path, [1, 2]).rollouts
    data, index = whole.read_bytes(), Index(growing := tmp_path / "growing.jsonl")
    assert not find(index)["groups"]
    for size in range(0, len(data) + 97, 97):
        growing.write_bytes(data[:size])
        rewards = [reward for group in find(index)["groups"] for reward in group["rewards"]]
        assert len(rewards) == data[:size].count(b"\n")
    assert find(index) == find(Index(whole))


@pytest.mark.parametrize("last", [1, 4, 6])
def test_steps_that_a_resume_replaced_are_gone_whatever_the_files_size(tmp_path, last):
    index = Index((folder := write_steps(tmp_path, range(1, 5), "Old")).rollouts)
    assert find(index)["total"] == 16
    truncate_records(folder, 1)
    write_steps(tmp_path, range(2, last + 1), "New")
    assert {group["step"] for group in find(index, search="old")["groups"]} == {1}
    assert find(index)["total"] == 4 * last
    with pytest.raises(PacelineError, match="step 7 has no such group"):
        read_group(index, GroupKey(step=7, environment="sums", prompt_id=0, epoch=7))


def test_damaged_lines_are_skipped_and_counted(tmp_path):
    path = write_steps(tmp_path, [1]).rollouts
    first, *rest = path.read_bytes().splitlines(keepends=True)
    damaged = [b"\0\xff\n", b"[1]\n", b"[" * 100_000 + b"\n", first[:99] + b"\n"]
    for change in {"step": 10**30}, {"reward": float("nan")}, {"prompt": 1}:
        damaged.append(json.dumps(json.loads(first) | change).encode() + b"\n")
    path.write_bytes(b"".join([first, *damaged, *rest]))
    found = find(Index(path))
    assert found["damaged_lines"] == 7 and found["groups"][0]["rewards"] == [1, 0, 0, 0]


def test_a_run_of_the_first_format_opens():
    index = Index(ROOT / "tests/stored/format_1/run/rollouts.jsonl")
    group = read_group(index, GroupKey(step=1, environment="default", prompt_id=1, epoch=0))
    assert group["prompt"][0]["text"] == "1+1" and group["rollouts"][0]["reward"] == 0.35
    assert {group["step"] for group in find(index)["groups"]} == {1, 2}


def test_a_search_has_a_deadline(tmp_path, monkeypatch):
    index = Index(write_steps(tmp_path, range(1, 31)).rollouts)
    monkeypatch.setattr(indexing, "QUERY_SECONDS", 0)
    with pytest.raises(PacelineError, match="try fewer steps"):
        find(index, search="nowhere")


def test_a_longer_run_takes_no_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "BLOCK_BYTES", 50_000)

    def peak(steps):
        path = write_steps(tmp_path / str(steps), range(1, steps), "x" * 1000).rollouts
        tracemalloc.start()
        find(Index(path), search="xx")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(20) * 1.3 > peak(120)


MARKS = [{"prompt_tokens": [1]}, {"completion": ""}, {"a": 1, "turns": [{"context": [1]}]}]
TRAPS = st.lists(st.sampled_from(MARKS + [json.dumps(mark) for mark in MARKS]), max_size=3)


@hypothesis.given(TRAPS, TRAPS, st.booleans())
def test_skimming_a_line_is_not_misled_by_users_own_keys(answer, content, has_turns):
    row = {"step": 1, "prompt_id": 2, "answer": answer, "prompt_tokens": [3], "completion": "4"}
    row |= {"reward": 5, "messages": [{"content": content}]} | (MARKS[2] if has_turns else {})
    line = json.dumps(row).encode()
    assert skim(line) == parse(line) is not None
