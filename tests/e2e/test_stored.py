"""What a released Paceline stored must open whole. Never write these folders again: add others."""

import shutil

import torch
import transformers

from paceline.models.saving import tensor_reader
from tests.conftest import ROOT
from tests.support.history import check_history

STORED = ROOT / "tests/stored"


def test_a_run_of_format_1_exports_reports_and_resumes(project):
    """Two ranks wrote it, in a run of two steps."""
    shutil.copytree(STORED / "format_1", project.root, dirs_exist_ok=True)
    project.set({"model.name": str(project.root / "model"), "run.resume": True})
    before = project.metrics()

    project.start("export", project.folder.root, "exported", "--base", "./model").finish()
    head = transformers.AutoModelForCausalLM.from_pretrained(project.root / "exported").lm_head
    read = tensor_reader(project.folder.checkpoints / "step_2", "state")
    assert torch.equal(head.weight, read("weights/lm_head.weight"))

    project.start("report", project.folder.root).finish()
    project.train().finish()
    assert "Resuming from step 2" in project.folder.log("trainer").read_text()
    assert project.metrics()[: len(before)] == before
    check_history(project)
