"""Real runs that are bound on either side, and what the trainer records and says of them."""

import itertools

import pytest

from paceline.report.pace import measure, recent_rows
from paceline.report.page import render
from paceline.report.verdict import diagnose
from paceline.run_folder import read_jsonl
from tests.support.records import Page, scalars

pytestmark = pytest.mark.slow

# Each part sleeps in proportion to what the other side has taken on this machine, so it is the
# slower of the two at any speed. Step 1 is left out, as it includes the warm-up.
SLOW_PARTS = """
import pathlib, statistics, time
from paceline.run_folder import read_jsonl

def recent(measure):
    rows = [row for row in read_jsonl(pathlib.Path({timeline!r})) if row["step"] > 1]
    return statistics.median([measure(row) for row in rows[-3:]] or [0])

def trainer_seconds(row):
    return sum(end - start for phase, start, end in row["trainer"] if phase != "wait")

def replica_seconds(row):
    return max((group["ended"] - group["began"] for group in row["groups"]), default=0)

def flat(completions, **columns):
    time.sleep(max(0.15, 2 * recent(trainer_seconds)))
    return [0.0] * len(completions)

def loss(tokens):
    time.sleep(max(0.4, 4 * recent(replica_seconds)))
    return -tokens.logprobs * tokens.advantages
"""


def write_slow_parts(project):
    (project.root / "slow.py").write_text(SLOW_PARTS.format(timeline=str(project.folder.timeline)))


def verdict_of(project):
    grpo = project.config().grpo
    return diagnose(measure(recent_rows(project.folder), grpo), grpo)


def test_a_slow_reward_binds_the_replicas_and_its_flat_groups_are_warned_of(project):
    write_slow_parts(project)
    project.set({"reward": "slow.py:flat", "scoring.workers": 1, "grpo.steps": 11})
    output, verdict = project.train().finish(), verdict_of(project)
    assert verdict.bottleneck == "replicas"
    assert verdict.headline in output and verdict.advice in output
    assert verdict.advice in Page(render(project.folder)).text
    assert output.count("had equal rewards") == 1


def test_a_slow_loss_binds_the_trainer_and_the_records_agree(project):
    write_slow_parts(project)
    project.set({"algorithm.loss": "slow.py:loss", "scoring.workers": 1, "grpo.steps": 6})
    output, verdict = project.train("data.eval=train.jsonl").finish(), verdict_of(project)
    assert verdict.bottleneck == "trainer" and verdict.advice in output

    rows = list(read_jsonl(project.folder.timeline))
    spans = [span for row in rows for span in row["trainer"]]
    assert {span[0] for span in spans} == {"wait", "learn", "refit", "save", "eval"}
    assert all(before[1] < before[2] <= after[1] for before, after in itertools.pairwise(spans))
    groups = [group for row in rows for group in row["groups"]]
    trained = {rollout["prompt_id"] for rollout in project.rollouts()}
    assert sorted(g["prompt_id"] for g in groups if not g["held_out"]) == sorted(trained)
    assert sum(g["decoding"][1] for g in groups) == sum(sum(g["lengths"]) for g in groups)
    assert 0 < sum(g["decoding"][2] for g in groups) < spans[-1][2]
    assert {group["replica"] for group in groups} == {"replica-0"}
    written = {(step, key): value for step, key, value in scalars(project.folder.root)}
    metrics = {(row["step"], k): row[k] for row in project.metrics() for k in row if k != "step"}
    assert written == pytest.approx(metrics)
