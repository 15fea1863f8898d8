"""A saved model is its initial folder with new weights."""

import json
import shutil

import pytest
import torch
import transformers

from paceline.models import saving
from tests.support.models import (
    random_model,
    rewrite_tensors,
    save_tiny_model,
    tensors_in,
)
from tests.support.rig import PROMPT
from tests.support.saved import train_and_save

FAMILIES = ["llama", "gpt2", "gpt_neox", "mixtral", "phimoe", "qwen2_moe", "qwen3_moe", "gpt_oss"]
FAMILIES += ["glm4_moe", "nemotron_h", "jamba", "gemma3", "qwen3_5", "qwen3_5_moe"]
IDS = torch.tensor([PROMPT[:12]])


def shapes_in(folder):
    return {name: tensor.shape for name, tensor in tensors_in(folder).items()}


def check_loads_whole(folder, trained):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    kind = getattr(transformers, name.replace("PhiMoE", "Phimoe"))
    loaded, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert torch.allclose(loaded(IDS).logits, trained(IDS).logits, atol=1e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_saved_model_loads_whole_under_its_initial_names_and_class(models, tmp_path, kind):
    trained = train_and_save(models(kind), tmp_path / "out")
    assert shapes_in(tmp_path / "out") == shapes_in(models(kind))
    check_loads_whole(tmp_path / "out", trained)


@pytest.mark.parametrize("kind", ["mixtral", "gemma3", "qwen3_5_moe"])
def test_files_that_use_the_loaded_models_names_keep_them(tmp_path, kind):
    save_tiny_model(tmp_path, kind)
    random_model(kind).save_pretrained(tmp_path, save_original_format=False)
    trained = train_and_save(tmp_path, tmp_path / "out")
    assert shapes_in(tmp_path / "out") == shapes_in(tmp_path)
    check_loads_whole(tmp_path / "out", trained)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_files_without_the_base_models_prefix_stay_without_it(tmp_path, kind):
    model = random_model(kind, tie_word_embeddings=True)
    save_tiny_model(tmp_path, kind, model)

    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix(f"{model.base_model_prefix}.")] = tensors.pop(name)

    rewrite_tensors(tmp_path, strip)
    trained = train_and_save(tmp_path, tmp_path / "out")
    assert shapes_in(tmp_path / "out") == shapes_in(tmp_path)
    check_loads_whole(tmp_path / "out", trained)


def test_a_model_goes_from_shards_to_shards(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "mixtral")
    (tmp_path / "model.safetensors").unlink()
    random_model("mixtral").save_pretrained(tmp_path, max_shard_size="200KB")
    monkeypatch.setattr(saving, "MAX_FILE_BYTES", 200_000)
    trained = train_and_save(tmp_path, tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    check_loads_whole(tmp_path / "out", trained)


def test_a_tied_head_that_the_files_hold_is_saved_as_trained(tmp_path):
    save_tiny_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    torch.save(random_model("llama").state_dict(), tmp_path / "pytorch_model.bin")
    trained = train_and_save(tmp_path, tmp_path / "out")
    assert torch.equal(tensors_in(tmp_path / "out")["lm_head.weight"], trained.lm_head.weight)


def test_parts_that_are_not_trained_are_kept_bit_for_bit(tmp_path):
    save_tiny_model(tmp_path, "qwen3_5")
    rewrite_tensors(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.rand(4, 4)}))
    train_and_save(tmp_path, tmp_path / "out")
    before, after = tensors_in(tmp_path), tensors_in(tmp_path / "out")
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert kept == {name for name in before if name.startswith(("model.visual.", "mtp."))}


def test_the_processors_files_are_kept_and_nothing_else(models, tmp_path):
    initial = shutil.copytree(models("gemma3"), tmp_path / "initial")
    kept = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
    for name in *kept, "trainer_state.json", "params.json":
        (initial / name).write_text(json.dumps({"file": name}))
    train_and_save(initial, tmp_path / "out")
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {*kept, *(path.name for path in models("gemma3").iterdir())}
    assert all((tmp_path / "out" / n).read_text() == (initial / n).read_text() for n in kept)


def test_the_template_that_was_trained_with_is_the_only_one_saved(models, tmp_path):
    initial = shutil.copytree(models("gemma3"), tmp_path / "initial")
    (initial / "chat_template.json").write_text(json.dumps({"chat_template": "old"}))
    (tmp_path / "own.jinja").write_text("new")
    train_and_save(initial, tmp_path / "out", chat_template=tmp_path / "own.jinja")
    assert [path.read_text() for path in (tmp_path / "out").glob("chat_template*")] == ["new"]


def test_every_part_of_the_config_names_the_dtype_that_was_saved(models, tmp_path):
    train_and_save(models("gemma3"), tmp_path / "out", dtype="bfloat16")
    assert "float32" not in (tmp_path / "out/config.json").read_text()
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.bfloat16}
