"""What a released Paceline stored must open whole. Never write these folders again: add others."""

import shutil

import pytest
import torch
import transformers

from tests.conftest import ROOT
from tests.support.history import check_history
from trainer_svc.learners.state_files import StateFiles

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("version", [1])
def test_a_stored_run_exports_reports_and_resumes(project, version):
    """Each is a run of two steps, on the same model and data. Two ranks of FSDP wrote format 1,
    and two data-parallel ranks of Megatron format 2."""
    shutil.copytree(STORED / "format_1/model", project.root / "model")
    shutil.copy(STORED / "format_1/train.jsonl", project.root)
    shutil.copytree(STORED / f"format_{version}/run", project.folder.root)
    project.set({"model.name": str(project.root / "model"), "run.resume": True})
    before = project.metrics()

    project.start("export", project.folder.root, "exported", "--base", "./model").finish()
    head = transformers.AutoModelForCausalLM.from_pretrained(project.root / "exported").lm_head
    read = StateFiles(project.folder.checkpoints / "step_2").read
    assert torch.equal(head.weight, read("weights/lm_head.weight"))

    project.start("report", project.folder.root).finish()
    project.train().finish()
    assert "Resuming from step 2" in project.folder.log("trainer").read_text()
    assert project.metrics()[: len(before)] == before
    check_history(project)
