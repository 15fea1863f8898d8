"""The rows and the reward of the real reasoning-gym."""

import asyncio
import json

import pytest

from paceline.data import read_rows
from paceline.data.gym import generate
from paceline.errors import PacelineError
from paceline.rewards.function import SampledGroup
from paceline.rewards.weighted import WeightedReward
from tests.support.groups import settings

pytestmark = pytest.mark.slow


def rows(source, split="train"):
    return list(generate(f"reasoning-gym:{source}", split))


def rewards(row, *texts, **fields):
    group = SampledGroup(json.loads(json.dumps(row)), list(texts), [], **fields)
    return [s.reward for s in asyncio.run(WeightedReward(settings(reward="reasoning-gym"))(group))]


def test_the_splits_share_no_question_even_in_a_task_that_has_only_200():
    task = "chain_sum(max_terms=2, max_digits=1, seed={})"
    train = [row["prompt"] for row in rows(task.format(0))]
    test = [row["prompt"] for row in rows(task.format(1), "test")]
    assert len(train) + len(test) == len({*train, *test}) == 200 and 15 < len(test) < 35
    assert rows(task.format(1) + "@test") == rows(task.format(1), "test")


def test_every_run_reads_the_same_rows_of_a_task_that_iterates_over_sets(monkeypatch):
    def read(source, hash_seed):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        return list(read_rows(f"reasoning-gym:{source}", settings().data, limit=5))

    first = read("ransom_note", "1")
    assert len(first) == 5 and first == read("ransom_note", "2")
    assert rewards(first[0], first[0]["answer"]) == [1]
    with pytest.raises(PacelineError, match=r"chain_sum\(terms=2\): TypeError: .* 'terms'"):
        read("chain_sum(terms=2)", "1")


def test_a_row_is_the_librarys_entry_and_gets_the_librarys_score():
    import reasoning_gym

    dataset = reasoning_gym.create_dataset("leg_counting", seed=7, size=20, max_animals=4)
    entries = {entry["question"]: entry for entry in dataset}
    found = rows("leg_counting(seed=7, size=5, max_animals=4)")
    assert len(found) == 5
    for row in found:
        entry, right = entries[row["prompt"]], row["answer"]
        wordy = f"It has {right} legs"
        assert (right, row["data_source"]) == (entry["answer"], "leg_counting")
        assert rewards(
            row, f" {right}\n", f"So <answer>{right}</answer>", "", f"<think>{right}"
        ) == [1, 1, 0, 0]
        assert rewards(row, wordy) == [dataset.score_answer(wordy, entry)] != [0]
        assert rewards(row, right, truncated=[True]) == [0]
    assert rewards({"prompt": "from another source"}, "1") == [None]


@pytest.mark.parametrize(
    "task", ["rearc", "n_queens", "countdown", "simple_integration", "string_insertion"]
)
def test_a_right_answer_scores_and_no_answer_runs_as_code(task, tmp_path):
    (row,), file = rows(f"{task}(size=1)"), tmp_path / "written"
    code = f"open({str(file)!r}, 'w')"
    spelled = "S(" + "+".join(map(repr, code)) + ")"
    right, *wrong = rewards(row, row["answer"], code, spelled)
    assert right == 1 and max(wrong) < 0.1 and not file.exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("chain_sun", "no such task: use one of ab, acre"),
        ("chain_sum(min_terms=9)", "max_terms must be >= min_terms"),
        ("chain_sum(size=0)", "size must be a whole number"),
        ("chain_sum(min_terms=2", "put quotes around it"),
        ("chain_sum(min_terms=len('ab'))", "expected reasoning-gym:task"),
        ("chain_sum@dev", "with @train or @test"),
    ],
)
def test_a_bad_source_is_refused(source, message):
    with pytest.raises((PacelineError, AssertionError), match=message):
        rows(source)
