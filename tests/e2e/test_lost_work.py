"""However a run ends or goes on, it keeps its work and says what it does."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from paceline.errors import STOPPED, PacelineError
from paceline.processes import kill_tree
from tests.support.children import child_with
from tests.support.history import check_history
from tests.support.models import random_model, save_tiny_model
from tests.support.project import REWARD, wait_until, write_rows
from trainer_svc.checkpoint.export import export

pytestmark = pytest.mark.slow

JUDGE = f"""{REWARD}
import os

def judge(completion_ids, trainer_state, **columns):
    rewards = slow(completion_ids, trainer_state)
    if os.path.exists("down"):
        raise ConnectionError("the judge is down")
    return rewards

def nothing(completions):
    return [None] * len(completions)

def loss(tokens):
    if os.path.exists("raise"):
        raise MemoryError("out of memory")
    return -tokens.logprobs * tokens.advantages * (float("nan") if os.path.exists("nan") else 1)
"""


@pytest.fixture(autouse=True)
def judged(project):
    (project.root / "reward.py").write_text(JUDGE)
    project.set({"reward": "reward.py:judge"})


def saved_steps(project):
    return [int(path.name.removeprefix("step_")) for path in project.folder.steps_saved()]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("down", "the judge is down"), ("nan", "not finite 5 times"), ("raise", "out of memory")],
)
def test_a_run_that_fails_saves_its_last_whole_step(project, fault, cause):
    project.set({"algorithm.loss": "reward.py:loss", "scoring.patience": 1})
    run = project.train("grpo.steps=100000")
    project.wait_for_steps(2)
    (project.root / fault).touch()
    output = run.finish(status=1)
    assert cause in output and f"Step {project.step} is saved" in output
    assert saved_steps(project) == [project.step]

    (project.root / fault).unlink()
    steps = project.step + 1
    project.train("run.resume=true", f"grpo.steps={steps}").finish()
    assert [row["step"] for row in project.metrics()] == list(range(1, steps + 1))


def test_closing_the_terminal_saves_the_last_whole_step(project):
    terminal, side = pty.openpty()
    command = ["env", "--default-signal=HUP"]  # The tests themselves may run under nohup.
    command += [sys.executable, "-m", "paceline", "train", project.path, "grpo.steps=100000"]
    run = subprocess.Popen(
        command, stdout=side, stderr=side, cwd=project.root, start_new_session=True
    )
    try:
        project.wait_for_steps(2)
        for descriptor in terminal, side:
            os.close(descriptor)
        for _ in range(2):  # From the kernel, and from the shell.
            run.send_signal(signal.SIGHUP)
        assert run.wait(120) == STOPPED
    finally:
        kill_tree(run.pid)
    assert saved_steps(project) == [project.step]


def test_under_nohup_a_hang_up_stops_nothing(project):
    with project.held_at(3):
        run = project.train("grpo.steps=6", prefix=["nohup"])
        wait_until(lambda: project.step, "a step")
        run.send_signal(signal.SIGHUP)
    assert "Finished 6 steps" in run.finish()


def test_checkpoints_are_also_written_by_time(project):
    project.train("run.checkpoint_minutes=1e-9", "run.keep_checkpoints=9").finish()
    assert saved_steps(project) == [1, 2, 3, 4]


def test_a_judges_outage_loses_no_group(project):
    project.set({"grpo.steps": 8, "grpo.prompts_per_step": 6})
    with project.held_at(3):
        run = project.train()
        wait_until(lambda: project.step, "a step")
        (project.root / "down").touch()
    run.wait_for("The reward is failing")
    (project.root / "down").unlink()
    run.finish()
    check_history(project)
    assert all(row["reward"] is not None for row in project.rollouts())


def test_a_run_that_trained_on_nothing_fails(project):
    output = project.train("reward=reward.py:nothing").finish(status=1)
    assert "trained on nothing" in output and "Finished" not in output and "Lost" not in output
    assert not project.folder.model.exists()


def test_a_frozen_sole_replica_is_restarted(project):
    run = project.train("grpo.steps=100000", "rollout.lease=2")
    project.wait_for_steps(8)
    child_with(run, "rollout").suspend()
    run.wait_for("restart 1 of")
    project.wait_for_steps(5)


def test_a_resume_says_that_it_starts_afresh_and_what_has_changed(project):
    project.set({"run.resume": True})
    assert "starts afresh" in project.train("grpo.steps=1").finish()
    output = project.train("grpo.steps=2").finish()
    assert "Resuming from step 1" in output and "Changed since" not in output

    data = project.root / "train.jsonl"
    write_rows(data, [json.loads(line) | {"answer": 0} for line in data.read_text().splitlines()])
    (project.root / "reward.py").write_text(JUDGE.replace("0.35", "0.5"))
    output = project.train("grpo.steps=3", "sampling.temperature=1").finish()
    assert all(part in output for part in ("answers", "reward's code", "temperature, from 0.7"))


def test_lora_adapters_go_only_with_the_weights_that_they_were_trained_on(
    project, models, tmp_path
):
    base = shutil.copytree(models(), tmp_path / "base")
    project.set({"model.name": str(base), "lora.rank": 4, "run.resume": True})
    project.train("grpo.steps=1").finish()
    moved = base.rename(tmp_path / "moved")
    save_tiny_model(base, "qwen3", random_model("qwen3", seed=1))
    assert "has other weights" in project.train().finish(status=1)
    with pytest.raises(PacelineError, match="has other weights"):
        export(project.folder.root, tmp_path / "out")
    project.train(f"model.name={moved}").finish()


@pytest.mark.parametrize(
    "command", [("eval", "config.yaml", "--data", "train.jsonl"), ("report", "run")]
)
def test_an_output_never_replaces_a_users_file(project, command):
    before = (project.root / "train.jsonl").read_bytes()
    assert "is there already" in project.start(*command, "--output", "train.jsonl").finish(status=1)
    assert (project.root / "train.jsonl").read_bytes() == before
