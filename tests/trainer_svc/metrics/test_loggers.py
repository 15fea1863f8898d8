import json
import os
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pydantic
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from paceline.run_folder import RunFolder
from tests.support.groups import settings
from tests.support.project import write_rows
from tests.support.records import scalars
from trainer_svc.metrics import loggers
from trainer_svc.metrics.loggers import LoggerThread, MetricLoggers


def feed(root, last_step, rewards, **insight):
    opened = MetricLoggers(settings(run={"dir": root}, insight=insight), last_step)
    for step, reward in rewards.items():
        opened.send({"step": step, "reward/mean": reward, "grad_norm": None})
    opened.close()


@pytest.mark.parametrize(("step", "torn", "kept"), [(2, 0, 2), (3, 2, 2), (3, 30, 2), (None, 0, 0)])
def test_tensorboard_keeps_no_step_past_a_resume(tmp_path, caplog, step, torn, kept):
    feed(tmp_path, None, {1: 0.25, 2: 0.5, 3: 0.75})
    [path] = RunFolder(tmp_path).tensorboard.iterdir()
    os.truncate(path, path.stat().st_size - torn)
    feed(tmp_path, step, {4: -1})
    before = [(1, "reward/mean", 0.25), (2, "reward/mean", 0.5)]
    assert scalars(tmp_path) == [*before[:kept], (4, "reward/mean", -1)] and not caplog.messages


@pytest.mark.parametrize("is_running", [False, True])
def test_tensorboard_shows_an_earlier_releases_steps_up_to_the_resume(tmp_path, is_running):
    """The stored file has steps 1 to 3, and an evaluation at step 3 alone."""
    folder = RunFolder(tmp_path).tensorboard
    shutil.copytree(Path(__file__).parents[2] / "stored/tensorboard", folder)
    before = EventAccumulator(str(folder)).Reload()
    times = [point.wall_time for point in before.Tensors("reward/mean")]
    feed(tmp_path, 2, {3: -1})
    after = (before if is_running else EventAccumulator(str(folder))).Reload()
    points = after.Tensors("reward/mean")
    assert [(p.step, *p.tensor_proto.float_val) for p in points] == [(1, 0.25), (2, 0.5), (3, -1)]
    assert [point.wall_time for point in points[:2]] == times[:2]
    assert "eval/reward" not in after.Tags()["tensors"] or not after.Tensors("eval/reward")


def test_tensorboard_can_be_turned_off(tmp_path):
    feed(tmp_path, None, {1: 0.5}, tensorboard=False)
    assert not list(tmp_path.iterdir())


def test_a_logger_that_fails_costs_one_warning(tmp_path, caplog):
    RunFolder(tmp_path).tensorboard.touch()
    feed(tmp_path, None, dict.fromkeys(range(50), 0.5))
    [warning] = caplog.messages
    assert "TensorBoard" in warning and "File exists" in warning


@pytest.mark.parametrize(("rows", "cause"), [(2, "in time"), (50, "steps behind")])
def test_a_logger_that_hangs_holds_nobody_up(monkeypatch, caplog, rows, cause):
    monkeypatch.setattr(loggers, "MAX_ROWS_BEHIND", 10)
    thread = LoggerThread("it", (stuck := threading.Event()).wait)
    for step in range(rows):
        thread.send({"step": step})
    thread.close(0.01)
    stuck.set()
    [warning] = caplog.messages
    assert cause in warning


@pytest.mark.parametrize("name", ["", "a/b/c", "team/", "https://wandb.ai/team"])
def test_a_wrong_wandb_project_is_refused(name):
    with pytest.raises(pydantic.ValidationError, match="entity/project"):
        settings(insight={"wandb": name})


RESUME_WITH_WANDB = """
from paceline.config import Config
from trainer_svc.metrics.loggers import MetricLoggers

config = Config(
    model={"name": "m"}, data={"train": "t"}, reward="math", run={"dir": "demo"},
    insight={"wandb": "team/sums"},
)
loggers = MetricLoggers(config, 2)
loggers.send({"step": 3, "reward/mean": 0.75})
loggers.close()
"""


def wandb_records(path):
    """A log in LevelDB's format after a header of 7 bytes, short enough to be one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at = path.read_bytes(), 7
    while at < len(data):
        _, length, _ = struct.unpack_from("<IHB", data, at)
        yield Record.FromString(data[at + 7 : (at := at + 7 + length)])


def test_wandb_gets_the_history_up_to_the_checkpoint_and_goes_on(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")  # It would report even when offline.
    for name in "HOME", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    (folder := RunFolder(tmp_path / "demo")).create()
    write_rows(folder.metrics, [{"step": n, "reward/mean": n, "loss": None} for n in (1, 2, 3)])
    command = [sys.executable, "-c", RESUME_WITH_WANDB]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")

    [path] = folder.root.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.entity, run.project, run.run_group) == ("team", "sums", "demo")
    assert run.display_name == "demo-from-2" and "grpo" in {i.key for i in run.config.update}
    history = [
        {"".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}
        for record in records
        if (items := record.history.item)
    ]
    assert [(row["_step"], row["reward/mean"]) for row in history] == [(1, 1), (2, 2), (3, 0.75)]
