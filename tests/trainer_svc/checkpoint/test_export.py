"""Exporting a checkpoint gives the model that its learner would have saved."""

import pytest
import torch

from paceline.errors import PacelineError
from paceline.run_folder import RunFolder
from tests.support.models import (
    configure,
    random_model,
    save_tiny_model,
    tensors_in,
)
from tests.support.steps import sampled, step, updates_for
from trainer_svc.checkpoint.export import export, save_final_model
from trainer_svc.checkpoint.manager import CheckpointManager, CheckpointMetadata


async def train_a_step(initial, run, dtype="float32", **sections):
    """Leaves a checkpoint and the learner's own `model/` in `run`."""
    sections |= {"model": {"dtype": dtype}}
    updates, folder = updates_for(initial, **sections), RunFolder(run)
    config, spec = configure(initial, run={"dir": run}, **sections)
    await step(updates, sampled(0))
    run.mkdir()
    folder.metrics.touch()
    folder.rollouts.touch()
    save_final_model(config, spec, updates.learner.weights)
    checkpoints, settings = CheckpointManager(folder, 1), config.model_dump(mode="json")
    checkpoints.write(CheckpointMetadata(1, {}, {}, "", {}, settings), updates.learner.capture())
    await checkpoints.flush()
    return folder


@pytest.mark.parametrize("lora", [{}, {"rank": 2}])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("qwen3_5", "float32"),
        ("gemma3", "float32"),
        ("mixtral", "float32"),
        ("nemotron_h", "bfloat16"),
    ],
)
async def test_an_export_has_the_tensors_of_the_runs_own_model(models, tmp_path, kind, dtype, lora):
    folder = await train_a_step(models(kind), tmp_path / "run", dtype, lora=lora)
    export(folder.root, tmp_path / "out")
    exported, own = tensors_in(tmp_path / "out"), tensors_in(folder.model)
    assert exported.keys() == tensors_in(models(kind)).keys()
    torch.testing.assert_close(exported, own)


@pytest.mark.parametrize("layers", [1, 3])
async def test_a_base_model_with_other_layers_is_refused(models, tmp_path, layers):
    folder = await train_a_step(models("llama"), tmp_path / "run")
    other = random_model("llama", num_hidden_layers=layers)
    with pytest.raises(PacelineError, match=r"model\.layers\.[12]\."):
        export(folder.root, tmp_path / "out", name=str(save_tiny_model(tmp_path / "b", "", other)))
