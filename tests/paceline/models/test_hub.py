"""Revisions of a model on the Hub, and the code that comes with a model."""

import shutil

import huggingface_hub.constants
import pytest
import transformers.dynamic_module_utils

from paceline.config.schema import ModelConfig
from paceline.errors import PacelineError
from paceline.models.hub import check_model, model_folder
from paceline.models.transfer import write_files
from tests.support.models import configure
from tests.support.own_code import save_model_with_code


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path / "modules")
    return save_model_with_code(tmp_path / "model")


def test_a_revision_chooses_the_config_and_the_weights(tmp_path, models, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--owner--name/refs").mkdir(parents=True)
    for branch, kind, commit in ("main", "qwen3", "a" * 40), ("older", "qwen2", "b" * 40):
        shutil.copytree(models(kind), refs.parent / "snapshots" / commit)
        (refs / branch).write_text(commit)
    for revision, kind, commit in (None, "qwen3", "a" * 40), ("older", "qwen2", "b" * 40):
        model = ModelConfig(name="owner/name", revision=revision)
        assert (check_model(model)["model_type"], model_folder(model).name) == (kind, commit)


def test_a_folder_has_no_revision():
    with pytest.raises(ValueError, match="revision is for a model on the Hub"):
        ModelConfig(name="/models/one", revision="main")


def test_a_models_code_is_not_run_by_default(own_code):
    (own_code / "configuration_halved.py").write_text(f"open('{own_code}/ran', 'w')")
    with pytest.raises(PacelineError, match=r"model\.trust_remote_code=true"):
        configure(own_code)
    assert not (own_code / "ran").exists()


def test_a_replica_takes_code_from_its_own_disk_and_never_from_the_trainer(own_code, tmp_path):
    config, spec = configure(own_code, model={"trust_remote_code": True})
    files, folder = spec.files(), tmp_path / "replica"
    assert not any(b"FACTOR" in content or b"class Halved" in content for content in files.values())
    folder.mkdir()
    write_files(folder, files, config.model)
    assert (folder / "factors.py").read_text() == "FACTOR = 0.5\n"

    with pytest.raises(PacelineError, match=r"unsafe name 'factors\.py'"):
        write_files(folder, files | {"factors.py": b""}, config.model)
    (own_code / "factors.py").write_text("FACTOR = 2\n")
    with pytest.raises(PacelineError, match=r"factors\.py of .* is not the same here"):
        write_files(folder, files, config.model)
    (own_code / "factors.py").unlink()
    with pytest.raises(PacelineError, match=r"cannot read factors\.py"):
        write_files(folder, files, config.model)
