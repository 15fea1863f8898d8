import errno
import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

from paceline import storage
from paceline.errors import PacelineError
from paceline.models.blocks import Block
from paceline.run_folder import RunFolder
from tests.support.steps import one_rank
from trainer_svc.checkpoint.manager import CheckpointManager, CheckpointMetadata
from trainer_svc.metrics.jsonl import truncate_records


class Tensors:
    """Stands where a learner would: these tests are about the files."""

    dp_rank = 0

    def __init__(self, value):
        self.weight = torch.full([5000], float(value))

    def state(self):
        yield Block.whole("weights/w", self.weight)

    def load_state(self, fill):
        fill(*self.state())


@pytest.fixture
def folder(tmp_path):
    truncate_records(RunFolder(tmp_path), None)
    return RunFolder(tmp_path)


async def save(checkpoints, *steps):
    for step in steps:
        metadata = CheckpointMetadata(
            step, {"step": step, "grad_norm": 0.1}, {"next": step}, "abc", {}, {}
        )
        checkpoints.write(metadata, one_rank(Tensors(step)).capture())
        await checkpoints.flush()


def names(folder):
    return sorted(path.name for path in folder.checkpoints.iterdir())


async def test_the_newest_are_kept_and_restore_tensors_and_random_state(folder):
    checkpoints, learner = CheckpointManager(folder, keep=2), Tensors(0)
    await save(checkpoints, 8, 9, 10)
    expected = torch.rand(3)
    assert names(folder) == ["step_10", "step_9"]
    assert checkpoints.newest().ledger == {"next": 10}
    assert checkpoints.restore(one_rank(learner)) == checkpoints.newest()
    assert learner.weight.unique().tolist() == [10]
    assert torch.equal(torch.rand(3), expected)


async def test_a_spared_checkpoint_stays_beside_the_newest(folder):
    checkpoints = CheckpointManager(folder, keep=1)
    checkpoints.spared.add(2)
    await save(checkpoints, 1, 2)
    assert names(folder) == ["step_1", "step_2"]
    await save(checkpoints, 3, 4)
    assert names(folder) == ["step_2", "step_4"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-7] ^= 1
    path.write_bytes(data)


def replace(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("state.safetensors", flip_a_bit),
        ("state.safetensors", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("state.safetensors", Path.unlink),
        ("checkpoint.json", Path.unlink),
        ("checkpoint.json", lambda path: path.write_text("")),
        ("checkpoint.json", lambda path: path.write_text("[1]")),
        ("checkpoint.json", replace('"next": 2', '"next": 3')),
    ],
)
async def test_a_damaged_checkpoint_is_set_aside_loudly_for_the_one_before(
    folder, caplog, file, damage
):
    checkpoints = CheckpointManager(folder, keep=2)
    await save(checkpoints, 1, 2)
    damage(folder.checkpoints / "step_2" / file)
    assert checkpoints.restore(one_rank(learner := Tensors(0))).step == 1
    assert learner.weight.unique().tolist() == [1]
    assert "step_2 is damaged" in caplog.text
    assert "Falling back to step_1" in caplog.text
    assert names(folder)[0].startswith("damaged_step_2")


@pytest.mark.parametrize("file", ["state.safetensors", "checkpoint.json"])
async def test_with_every_checkpoint_damaged_nothing_is_touched(folder, file):
    checkpoints = CheckpointManager(folder, keep=2)
    await save(checkpoints, 1)
    flip_a_bit(folder.checkpoints / "step_1" / file)
    with pytest.raises(PacelineError, match="every checkpoint"):
        assert checkpoints.newest()
        checkpoints.restore(one_rank(Tensors(0)))
    assert names(folder) == ["step_1"]


async def test_a_newer_format_is_refused_and_not_taken_for_damage(folder):
    checkpoints = CheckpointManager(folder, keep=2)
    await save(checkpoints, 1, 2)
    manifest = folder.checkpoints / "step_2/checkpoint.json"
    manifest.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(PacelineError, match="format 99, from a newer Paceline"):
        checkpoints.newest()


async def test_a_write_that_runs_out_of_room_is_a_clear_error_and_keeps_the_last_good_one(folder):
    checkpoints = CheckpointManager(folder, keep=1)
    await save(checkpoints, 1)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(PacelineError, match=r"cannot write .*step_2.*: .*File too large"):
            await save(checkpoints, 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert names(folder) == ["step_1"]
    assert checkpoints.newest().step == 1


async def test_a_disk_that_fills_as_the_files_are_flushed_keeps_the_last_good_one(
    folder, monkeypatch
):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoints = CheckpointManager(folder, keep=1)
    await save(checkpoints, 1)
    monkeypatch.setattr(storage, "fsync", full)
    with pytest.raises(PacelineError, match=r"step_2.*: No space left on device"):
        await save(checkpoints, 2)
    assert names(folder) == ["step_1"]


async def test_what_a_crash_left_half_written_is_ignored_and_cleared(folder):
    checkpoints = CheckpointManager(folder, keep=2)
    await save(checkpoints, 1)
    shutil.copytree(folder.checkpoints / "step_1", folder.checkpoints / ".step_5.partial")
    assert checkpoints.newest().step == 1
    await save(checkpoints, 2)
    assert names(folder) == ["step_1", "step_2"]


@pytest.mark.parametrize(("step", "kept"), [(None, []), (1, [0, 1]), (7, [0, 1, 2])])
def test_records_are_cut_back_to_the_checkpoint_and_lose_a_torn_line(folder, step, kept):
    for path in folder.metrics, folder.rollouts:
        path.write_text('{"step": 0}\n{"step": 1, "a": 1}\n{"step": 2, "a": 1}\n{"step": 3, "a"')
    assert truncate_records(folder, step) == (kept[-1] if kept else None)
    assert [row["step"] for row in folder.read_metrics()] == kept
    assert folder.rollouts.read_text() == folder.metrics.read_text()
