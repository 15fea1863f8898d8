"""`paceline.train`, from scripts that have no `__main__` guard, and from a notebook."""

import json
import os
import signal

import nbclient
import nbformat
import pytest
import torch

from tests.conftest import ROOT
from tests.support.models import tensors_in

PROLOGUE = """
import functools, json, signal
import paceline

def make_reward(base):
    return lambda completion_ids, bonus, **_: [base + bonus[0] + i[0] % 2 for i in completion_ids]

rows = [{"prompt": f"{n}+{n}", "bonus": 10} for n in range(6)]
train = functools.partial(paceline.train, "config.yaml", data=rows, reward=make_reward(100))
"""


def start(project, code):
    (project.root / "script.py").write_text(PROLOGUE + code)
    return project.start("script", module="script")


def test_a_script_trains_on_its_own_rows_and_closure(project):
    code = """
seen, handler = [], signal.getsignal(signal.SIGINT)
run = train(grpo={"steps": 2}, on_step=seen.append)
assert seen == run.metrics and not run.stopped and signal.getsignal(signal.SIGINT) is handler
rewards = [rollout["reward"] for rollout in run.rollouts()]
print("RESULT", json.dumps([run.metrics[-1], rewards, str(run.model)]))
"""
    output = start(project, code).finish()
    last, rewards, model = json.loads(output.partition("RESULT")[2])
    assert "step 2/2" in output
    assert last["step"] == 2 and 110 <= last["reward/mean"] == last["rewards/lambda"] <= 111
    assert len(rewards) == 16 and set(rewards) == {110, 111}
    assert model == str(project.folder.model) and tensors_in(project.folder.model)


@pytest.mark.slow
def test_a_callback_stops_a_run_which_has_its_model_and_resumes(project, models):
    code = """
run = train(grpo={"steps": 10_000}, on_step=lambda metrics: metrics["step"] >= 2)
stopped_at = run.metrics[-1]["step"]
assert run.stopped and 2 <= stopped_at < 10_000

def fail(metrics):
    raise KeyError(metrics["step"])

try:
    train(grpo={"steps": 10_000}, run={"resume": True}, on_step=fail)
except KeyError as error:
    assert error.args == (stopped_at + 1,)
    print("RAISED", stopped_at)
"""
    stopped_at = int(start(project, code).finish().partition("RAISED")[2])
    assert [row["step"] for row in project.metrics()] == list(range(1, project.step + 1))
    assert project.folder.steps_saved()[-1].name.endswith(str(project.step))
    assert project.step > stopped_at and not project.folder.model_is_newest()
    initial, trained = tensors_in(models()), tensors_in(project.folder.model)
    assert initial.keys() == trained.keys()
    assert not all(torch.equal(initial[name], trained[name]) for name in initial)


@pytest.mark.slow
def test_an_interrupt_checkpoints_and_a_replica_from_elsewhere_gets_no_code(project):
    code = """
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    train(grpo={"steps": 100_000})
except KeyboardInterrupt:
    print("INTERRUPTED")
"""
    script = start(project, code)
    project.wait_for_steps(1)
    assert "it was given to paceline.train as a function" in project.replica().finish(1)
    script.send_signal(signal.SIGINT)
    assert "INTERRUPTED" in script.finish()
    assert project.folder.steps_saved()[-1].name.endswith(str(project.step))


@pytest.mark.slow
def test_the_real_error_is_raised(project):
    code = """
for broken in lambda completions, nowhere: [], lambda completions: [1 / 0]:
    try:
        train(reward=broken, scoring={"patience": 0})
    except paceline.PacelineError as error:
        print("RAISED", error)
"""
    _, column, division = start(project, code).finish().split("RAISED")
    assert "nowhere" in column
    assert "ZeroDivisionError" in division and "in <lambda>" in division


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/train.ipynb", 4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=400)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert "step 1/" in "".join(output.get("text", "") for output in outputs)
    assert tensors_in(tmp_path / "runs/notebook/model")
