import pytest

from paceline.config.schema import Grpo
from paceline.report.pace import measure, recent_rows
from paceline.report.verdict import Pace, judge
from paceline.run_folder import RunFolder
from tests.support.project import write_rows


@pytest.mark.parametrize(
    ("working", "waiting", "sampling", "slowest", "replicas", "grpo", "expected", "words"),
    [
        (10, 0, 4, 1, 1, {}, ("trainer", 1), "1 replica is enough"),
        (10, 0.5, 18, 1, 6, {}, ("trainer", 2), "2 replicas would be enough"),
        (10, 1, 20, 1, 2, {}, ("neither", 2), "Keep 2 replicas"),
        (10, 25, 35, 5, 1, {}, ("replicas", 4), "from 35 s to 10 s"),
        (10, 20, 60, 60, 2, {}, ("replicas", None), "cannot help, as the slowest group"),
        (1, 39, 40, 10, 1, {}, ("replicas", None), "8 replicas could at best cut a step from 40"),
        (10, 6, 18, 5, 2, {}, ("trainer", None), "Each side waits for the other"),
        (10, 20, 20, 5, 1, {"max_lag": 0}, ("replicas", None), "4 replicas could at best cut the"),
        (10, 5, 40, 5, 8, {"max_lag": 0}, ("trainer", None), "max_lag=1. More replicas cannot"),
        (10, 20, 20, 5, 1, {"max_lag": 4, "lead": 0}, ("replicas", None), "try grpo.lead=1"),
    ],
)
def test_the_verdict(working, waiting, sampling, slowest, replicas, grpo, expected, words):
    pace = Pace(working, waiting, sampling, slowest / 2, slowest, replicas, steps=5)
    verdict = judge(pace, Grpo(**grpo))
    assert (verdict.bottleneck, verdict.replicas) == expected and words in verdict.advice


def steps(count, lasting, *, first=1, replicas=1, origin=0):
    """Each takes 20 s, the last 2 to learn. `lasting` has each group's seconds and tokens."""
    for step in range(first, first + count):
        at = 20 * step
        group = {"replica": "a", "prompt_id": 0, "held_out": False, "began": at}
        yield {
            "step": step,
            "origin": origin,
            "replicas": replicas,
            "trainer": [["wait", at, at + 18], ["learn", at + 18, at + 20]],
            "groups": [group | {"ended": at + took, "longest": n} for took, n in lasting],
        }


def test_a_replicas_time_is_shared_among_its_groups():
    pace = measure(list(steps(6, [(18, 9)] * 3)), Grpo(prompts_per_step=3))
    assert pace == Pace(2, 18, 18, pytest.approx(6), pytest.approx(6), replicas=1, steps=3)


def test_a_long_group_takes_as_long_alone_if_load_does_not_slow_a_token():
    grpo, lengths = Grpo(prompts_per_step=4), (6, 9, 12, 18)
    unslowed = measure(list(steps(6, [(n, n) for n in lengths])), grpo)
    assert unslowed.slowest == pytest.approx(18)
    # One token at a time, in turn: the same seconds now come from fewer tokens.
    slowed = measure(list(steps(6, [(6, 3), (9, 5), (12, 8), (18, 20)])), grpo)
    assert slowed.slowest == pytest.approx(10)


def test_the_last_of_a_queue_is_not_taken_for_a_slow_group():
    grpo = Grpo(prompts_per_step=6, max_lag=0)
    pace = measure(list(steps(3, [(3 * place, 9) for place in range(1, 7)])), grpo)
    assert pace.slowest < 9 and "could at best cut the wait" in judge(pace, grpo).advice


def test_a_straggler_that_others_pass_is_slow_in_itself():
    rows = list(steps(6, [(18, 9), (1, 9), (1, 9)]))
    for row in rows:
        for group in row["groups"][1:]:
            group |= {"began": group["began"] + 9, "ended": group["ended"] + 9}
    assert measure(rows, Grpo(prompts_per_step=3)).slowest == 18


def test_only_the_last_start_and_the_newest_settled_fleet_count(tmp_path):
    folder, grpo, group = RunFolder(tmp_path), Grpo(prompts_per_step=1), [(1, 1)]
    rows = [
        *steps(9, group, replicas=2, origin=1),
        *steps(9, group, first=10),
        *steps(4, group, first=19, replicas=2),
        *steps(3, group, first=23, replicas=7),
    ]
    write_rows(folder.timeline, rows)
    pace = measure(recent_rows(folder), grpo)
    assert (pace.replicas, pace.steps) == (2, 4)
    assert measure(rows[:3], grpo) is None and measure(rows[:4], grpo).steps == 1
