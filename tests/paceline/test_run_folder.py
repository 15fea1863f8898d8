"""Which of a run's weights are newest, and what its folder leaves alone."""

import os
import shutil

import pytest

from paceline.config import load_config
from paceline.config.yaml_io import load_yaml
from paceline.run_folder import RunFolder, write_model_step
from tests.conftest import ROOT

STORED = ROOT / "tests/stored/format_1/run"
OWN = "# My notes.\nmodel: {name: a/b}\ndata: {train: rows.jsonl}\nreward: math\n"


@pytest.mark.parametrize("model_is_younger", [False, True])
@pytest.mark.parametrize(("step", "is_newest"), [(4, False), (10, True), (12, True)])
def test_steps_and_not_file_times_say_whether_the_model_is_newest(
    tmp_path, step, is_newest, model_is_younger
):
    run = RunFolder(tmp_path)
    for path in run.model, run.checkpoints / "step_4", run.checkpoints / "step_10":
        path.mkdir(parents=True)
    write_model_step(run.model, step)
    os.utime(run.model, (0, 4e9 if model_is_younger else 1))
    assert run.model_is_newest() == is_newest


def test_a_stored_model_is_newest_until_its_run_goes_on(tmp_path):
    run = RunFolder(shutil.copytree(STORED, tmp_path / "run"))
    assert run.model_is_newest()
    run.write_config(load_config(run.config, ["grpo.steps=9"]).model_dump(mode="json"), STORED)
    (run.checkpoints / "step_3").mkdir()
    with run.metrics.open("a") as file:
        file.write('{"step": 3}\n')
    assert not run.model_is_newest()


@pytest.mark.parametrize("source", ["config.yaml", "other.yaml"])
def test_a_users_config_in_the_run_folder_is_never_rewritten(tmp_path, source):
    for name in "config.yaml", "other.yaml":
        (tmp_path / name).write_text(OWN)
    run = RunFolder(tmp_path)
    for steps in 3, 7:
        config = load_config(tmp_path / source, [f"grpo.steps={steps}"])
        run.write_config(config.model_dump(mode="json"), tmp_path / source)
        assert load_yaml(run.config)["grpo"]["steps"] == steps
    assert (tmp_path / "config.yaml").read_text() == OWN


def test_the_runs_own_record_is_brought_up_to_date_in_place(tmp_path):
    (source := tmp_path / "job.yaml").write_text(OWN)
    run = RunFolder(tmp_path)
    for steps in 3, 7:
        config = load_config(source, [f"grpo.steps={steps}"])
        run.write_config(config.model_dump(mode="json"), source)
    assert load_yaml(tmp_path / "config.yaml")["grpo"]["steps"] == 7
