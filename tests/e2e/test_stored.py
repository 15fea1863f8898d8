"""What a released Paceline stored must open whole. Never write these folders again: add others."""

import shutil

import pytest
import torch
import transformers

from tests.conftest import ROOT
from tests.support.history import check_history

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stored_run_exports_reports_and_resumes(project, version):
    """Two ranks wrote each, in the same run of two steps."""
    shutil.copytree(STORED / "format_1/model", project.root / "model")
    shutil.copy(STORED / "format_1/train.jsonl", project.root)
    shutil.copytree(STORED / f"format_{version}/run", project.folder.root)
    project.set({"model.name": str(project.root / "model"), "run.resume": True})
    before = project.metrics()

    project.start("export", project.folder.root, "exported", "--base", "./model").finish()
    load = transformers.AutoModelForCausalLM.from_pretrained
    exported, trained = load(project.root / "exported"), load(STORED / "format_1/run/model")
    torch.testing.assert_close(exported.state_dict(), trained.state_dict(), rtol=0, atol=1e-5)

    project.start("report", project.folder.root).finish()
    project.train().finish()
    assert "Resuming from step 2" in project.folder.log("trainer").read_text()
    assert project.metrics()[: len(before)] == before
    check_history(project)
