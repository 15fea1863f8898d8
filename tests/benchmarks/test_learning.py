"""The learning benchmark's problems, reward, clock and tables."""

import random
from statistics import fmean

import pytest

from benchmarks.learning import table, workload
from benchmarks.learning.curves import Curve, first_reached, seconds_at_evaluations
from benchmarks.learning.problems import SHORTCUT_SHARE, Task
from benchmarks.learning.reward import right_answer

TASK = Task(31, range(2, 10), range(2, 17))
PROBLEMS = TASK.sample(500, "test")


def test_the_answer_and_every_line_follow_from_the_prompt():
    for problem in PROBLEMS:
        givens, _, question = problem.prompt.partition(" find ")
        values = {}
        exec(givens, values)
        assert problem.answer == str(values[question.split()[0]] % TASK.modulus)
        assert len(problem.lines) == givens.count(";") - 1
        for line in problem.lines:
            name, *sides = line.removesuffix(" ;").split(" = ")
            assert {eval(side, values) % TASK.modulus for side in sides} == {int(sides[-1])}
            assert values[name] % TASK.modulus == int(sides[-1])


def test_solutions_have_every_length_and_only_known_words():
    assert {len(problem.lines) for problem in PROBLEMS} == set(TASK.lines)
    text = " ".join(f"{problem.prompt} {problem.solution()}" for problem in PROBLEMS)
    assert set(text.split()) <= set(TASK.words())


def test_a_seed_repeats_its_problems_but_for_those_to_avoid():
    assert TASK.sample(500, "test") == PROBLEMS != TASK.sample(500, "other")
    held_out = frozenset(problem.prompt for problem in PROBLEMS[:100])
    others = TASK.sample(500, "test", held_out)
    assert len(others) == 500
    assert not held_out & {problem.prompt for problem in others}


def test_demonstrations_are_right_and_a_shortcut_leaves_out_two_lines_or_more():
    rng = random.Random(0)
    texts = [problem.demonstration(rng) for problem in PROBLEMS]
    assert set(right_answer(texts, [problem.answer for problem in PROBLEMS])) == {1.0}
    left_out = [len(p.lines) - text.count(";") for p, text in zip(PROBLEMS, texts, strict=True)]
    assert 1 not in left_out
    assert fmean(map(bool, left_out)) == pytest.approx(SHORTCUT_SHARE, abs=0.06)


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        ("b = a + 2 = 10 + 2 = 12 ; answer 12", 1),
        (" answer 12 ", 1),
        ("b = a + 2 = 10 + 2 = 12 ; answer 2", 0),
        ("b = a + 2 = 10 + 2 = 12", 0),
        ("answer 1 2", 0),
        ("answer 12 13", 0),
        ("answer 11 answer 12", 0),
        ("answer", 0),
        ("", 0),
    ],
)
def test_only_one_right_answer_at_the_end_is_rewarded(completion, reward):
    assert right_answer(completions=[completion], answer=["12"], prompts=["p"]) == [reward]


def test_the_clock_ignores_start_up_and_a_head_start_from_an_evaluation():
    times = [60, 0, 0, 0, *[1] * 6, 0, 0, 0, 0, *[2] * 6, 9, 9]
    rows = [{"step": 0}, *({"step": n, "time/step": t} for n, t in enumerate(times, 1))]
    assert seconds_at_evaluations(rows, 20) == [0, 10, 30]


@pytest.mark.parametrize(("goal", "place"), [(0.1, 0), (0.4, 5), (0.7, 27.5), (0.9, None)])
def test_a_goal_is_reached_where_the_line_first_crosses_it(goal, place):
    assert first_reached(goal, [0, 10, 20, 30], [0.2, 0.6, 0.4, 0.8]) == pytest.approx(place)


def result(accuracies, seconds_a_step, is_timed=True, weights="same"):
    steps = workload.EVAL_EVERY * (len(accuracies) - 1)
    rows = [{"step": step, "time/step": seconds_a_step} for step in range(steps + 1)]
    for row, accuracy in zip(rows[:: workload.EVAL_EVERY], accuracies, strict=True):
        row["eval/reward"] = accuracy
    scores = {"sampled": 0.5, "greedy": 0.5}
    return {
        "settings": {"steps": steps, "lr": 1e-5},
        "hardware": "CPU",
        "pretraining": {"parameters": 1, "steps": 1, "seconds": 1, "sha256": weights, **scores},
        "is_timed": is_timed,
        "command_seconds": 1,
        "final": scores,
        "rows": rows,
    }


def test_the_ratio_counts_neither_the_peers_flat_end_nor_an_untimed_runs_seconds():
    ours = [result([0.25, 0.5, 0.75], 1), result([0.25, 0.5, 0.75], 100, is_timed=False)]
    curves = {"trl": Curve("TRL", [result([0.25, 0.75, 0.75], 6)]), "lag-4": Curve("Ours", ours)}
    text = table.describe(curves)
    assert text.endswith("| 20.0 | 3.0x |")
    assert "Warning" not in text


def test_runs_from_different_weights_get_a_warning():
    runs = [result([0.2, 0.4], 1), result([0.2, 0.4], 1, weights="other")]
    assert "differ in their initial weights" in table.describe({"lag-0": Curve("Ours", runs)})
