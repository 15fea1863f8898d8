"""A whole run of a model that comes with its own code."""

import pytest

from tests.support.own_code import save_model_with_code


@pytest.mark.slow
def test_a_trusted_model_trains_with_its_own_code_and_is_saved_with_it(project, tmp_path):
    folder, env = save_model_with_code(tmp_path / "own"), {"HF_MODULES_CACHE": str(tmp_path / "m")}
    overrides = f"model.name={folder}", "model.trust_remote_code=true", "grpo.steps=2"
    project.train(*overrides, env=env, cold=True).finish()
    assert project.metrics()[0]["mismatch/token_mult_prob_error"] < 1.001
    assert (project.folder.model / "factors.py").exists()
