"""`paceline train`, as a user runs it."""

import os
import shutil
import signal

import pytest
import torch
import transformers

from paceline.config import load_config
from paceline.errors import STOPPED
from tests.support.children import assert_gone, assert_none_left, child_with, descendants
from tests.support.history import check_history
from tests.support.project import wait_until, write_rows
from trainer_svc.learners.state_files import StateFiles

METRICS = {
    "step",
    "reward/mean",
    "lag/max",
    "tokens/completion",
    "time/step",
    "time/exposed_generation",
    "time/refit",
    "time/refit_pause",
    "refit/bytes",
    "fleet/replicas",
    "mismatch/token_mult_prob_error",
    "mismatch/gen_kl_error",
}


def test_a_run_shows_its_progress_and_fills_its_folder(project):
    write_rows(project.root / "eval.jsonl", [{"question": "1+1"}, {"question": "2+2"}])
    project.set({"data.eval": "eval.jsonl", "grpo.steps": 8, "run.checkpoint_every": 3})
    project.set({"trainer.recompute": False})  # A GPU's memory would decide it.
    output = project.train().finish()

    assert all(part in output for part in ("step 8/8", "lag", "tokens/s", "left", "Finished 8"))
    check_history(project)
    first, *steps = project.metrics()
    assert first["step"] == 0 and "eval/reward" in first and "eval/reward" in steps[-1]
    assert all(row.keys() >= METRICS for row in steps)
    folder = project.folder
    assert load_config(folder.config) == project.config()
    assert {p.name for p in folder.checkpoints.iterdir()} == {"step_6", "step_8"}
    assert {p.name for p in folder.log("trainer").parent.iterdir()} == {
        "trainer.log",
        "replica-0.log",
    }
    trained = transformers.AutoModelForCausalLM.from_pretrained(folder.model).lm_head.weight
    saved = StateFiles(folder.checkpoints / "step_8").read("weights/lm_head.weight")
    initial = transformers.AutoModelForCausalLM.from_pretrained(project.config().model.name)
    assert torch.equal(trained, saved.to(trained.dtype))
    assert not torch.equal(saved, initial.lm_head.weight)
    assert transformers.AutoTokenizer.from_pretrained(folder.model).chat_template

    before = folder.metrics.read_bytes()
    assert "run.resume=true" in project.train().finish(status=1)
    assert folder.metrics.read_bytes() == before


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it makes up a GPU")
def test_the_trainer_gets_the_sizes_that_fit_beside_its_replica(project):
    """Each process is estimated at 3 GiB and a little, so this card holds the two only just."""
    (program := project.root / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-0, 7295, 0, 580'")
    program.chmod(0o755)
    path = f"{project.root}:{os.environ['PATH']}"
    project.train("model.max_length=32", env={"PATH": path}, cold=True).finish()
    check_history(project)
    assert "micro_batch_tokens=4096 and recompute=long" in project.folder.log("trainer").read_text()


def test_two_runs_share_a_host(project):
    for run in [project.train(f"run.dir={name}") for name in ("one", "two")]:
        run.finish()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats bit for bit")
@pytest.mark.slow
def test_an_interrupted_deterministic_run_ends_bit_for_bit_like_an_uninterrupted_one(project):
    project.set({"grpo.steps": 16, "grpo.max_lag": 0, "reward": "reward.py:slow"})
    project.set({"run.deterministic": True, "run.resume": True, "run.checkpoint_every": 5})
    project.train("run.dir=straight").finish()

    with project.held_at(4):
        run = project.train()
        wait_until(lambda: project.step >= 2, "step 2")
        run.send_signal(signal.SIGINT)
        assert "run.resume=true" in run.finish(STOPPED)
    assert (project.folder.checkpoints / f"step_{project.step}").exists()
    newest = project.folder.checkpoints / "step_10/state.safetensors"
    with project.held_at(14):
        run = project.train()
        wait_until(lambda: project.step >= 12 and newest.exists(), "step 12")
        children = descendants(run)
        run.kill()
        assert_gone(children)
    newest.write_bytes(newest.read_bytes()[:-1])
    assert "Falling back to step_5" in project.train().finish()

    check_history(project)
    for name in (
        "model/model.safetensors",
        "checkpoints/step_16/state.safetensors",
        "rollouts.jsonl",
    ):
        straight, resumed = (project.root / run / name for run in ("straight", "run"))
        assert straight.read_bytes() == resumed.read_bytes(), name


@pytest.mark.slow
def test_a_resume_with_other_prompts_is_refused_and_loses_nothing(project):
    project.train().finish()
    before = project.folder.rollouts.read_bytes()
    write_rows(project.root / "train.jsonl", [{"prompt": "other"}])
    assert "data.train is not what it was" in project.train("run.resume=true").finish(status=1)
    assert project.folder.rollouts.read_bytes() == before


def test_sigkill_to_the_launcher_leaves_no_child_or_grandchild(project):
    run = project.train("grpo.steps=100000", cold=True)
    project.wait_for_steps(1)
    children = descendants(run)
    assert any("rollout_svc.envs.reward_worker" in child.cmdline() for child in children)
    run.kill()
    assert_gone(children)


def test_sigterm_during_start_up_leaves_no_child(project):
    run = project.train(cold=True)
    wait_until(lambda: child_with(run, "rollout"), "the replica's process")
    children = descendants(run)
    run.terminate()
    assert_gone(children)
    run.finish(STOPPED, seconds=10)


@pytest.mark.slow
def test_a_crashed_replica_is_restarted_a_bounded_number_of_times(project):
    run = project.train("grpo.steps=100000", "rollout.max_restarts=1", "reward=reward.py:slow")
    project.wait_for_steps(1)
    child_with(run, "rollout").kill()
    run.wait_for("restart 1 of 1")
    project.wait_for_steps(5)
    child_with(run, "rollout").kill()
    assert "no restarts are left" in run.finish(status=1)
    assert (project.folder.checkpoints / f"step_{project.step}").exists()


@pytest.mark.slow
def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(project):
    (project.root / "reward.py").write_text("def parity(**columns):\n    return {}['oops']\n")
    output = project.train("grpo.steps=100000").finish(status=1)
    assert 'reward.py", line 2, in parity' in output and "KeyError: 'oops'" in output


@pytest.mark.slow
def test_a_trainer_that_dies_as_it_starts_is_explained_and_leaves_no_process(project, tmp_path):
    broken = shutil.copytree(project.config().model.name, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"not weights")
    run = project.train(f"model.name={broken}")
    assert "trainer: cannot load the weights" in run.finish(status=1)
    assert project.folder.log("replica-0").exists()
    assert_none_left(project)


def test_a_replica_that_dies_as_it_starts_is_explained_and_leaves_no_process(project):
    fails_there = "import sys\nassert 'reward_worker' not in sys.argv[0], 'no licence here'\n"
    (project.root / "reward.py").write_text(fails_there + "def parity(**columns): ...\n")
    output = project.train().finish(status=1)
    assert "replica-0: reward: cannot import" in output and "no licence here" in output
    assert_none_left(project)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("grpo.stepz=3", "unknown key grpo.stepz: did you mean grpo.steps?"),
        ("data.train=absent.jsonl", "absent.jsonl: No such file or directory"),
        ("model.name=no/such/model", "neither a folder nor a model"),
        ("model.name=./absent", "absent/config.json: No such file or directory"),
        ("reward=reward.py:absent", "has no function 'absent'"),
        ("trainer.listen=0.0.0.0:0", "PACELINE_INSECURE=1"),
    ],
)
def test_bad_input_gets_one_line_before_torch_is_imported(project, override, cause):
    (project.root / "torch.py").write_text("raise SystemExit('torch was imported')")
    (line,) = project.train(override, cold=True).finish(status=1).splitlines()
    assert line.startswith("error: ") and cause in line
    assert not project.folder.root.exists()
