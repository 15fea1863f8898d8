"""A quantised checkpoint is dequantised, or refused before any work."""

import shutil

import pytest
import torch

from paceline.config.schema import ModelConfig
from paceline.errors import PacelineError
from paceline.models.hub import check_model
from paceline.models.saving import host_copy, save_model
from tests.support.models import (
    DEVICE,
    configure,
    rewrite_tensors,
    save_tiny_model,
    tensors_in,
)
from tests.support.saved import FP8, declare, to_fp8, to_mxfp4
from trainer_svc.learners.registry import make_learner

MEGATRON = pytest.mark.slow


def loaded_and_saved(folder, backend="transformers"):
    config, spec = configure(folder, trainer={"backend": backend})
    (folder / "out").mkdir()
    save_model(folder / "out", spec, make_learner(config, spec, DEVICE).weights())
    assert "quantization_config" not in (folder / "out/config.json").read_text()
    assert b"quantization_config" not in spec.files()["config.json"]
    return tensors_in(folder / "out")


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("qwen3", "transformers"),
        ("qwen3_moe", "transformers"),
        pytest.param("qwen3", "megatron", marks=MEGATRON),
        pytest.param("qwen3_moe", "megatron", marks=MEGATRON),
    ],
)
def test_fp8_weights_are_trained_and_saved_with_their_scales_applied(tmp_path, kind, backend):
    meant = to_fp8(save_tiny_model(tmp_path, kind))
    declare(tmp_path, FP8)
    torch.testing.assert_close(loaded_and_saved(tmp_path, backend), meant, rtol=0, atol=0)


def test_fp8_under_text_config_is_dequantised_with_the_parts_that_are_not_trained(tmp_path):
    save_tiny_model(tmp_path, "qwen3_5")
    rewrite_tensors(tmp_path, lambda t: t.update({"mtp.up_proj.weight": torch.rand(96, 128)}))
    meant = to_fp8(tmp_path)
    declare(tmp_path, FP8, "text_config")
    torch.testing.assert_close(loaded_and_saved(tmp_path), meant, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["transformers", pytest.param("megatron", marks=MEGATRON)])
def test_mxfp4_experts_are_dequantised(tmp_path, backend):
    meant = to_mxfp4(save_tiny_model(tmp_path, "gpt_oss"))
    declare(tmp_path, {"quant_method": "mxfp4"})
    torch.testing.assert_close(loaded_and_saved(tmp_path, backend), meant, rtol=0, atol=0)


def test_unquantised_weights_under_a_stale_quantization_config_load_as_they_are(tmp_path):
    declare(save_tiny_model(tmp_path, "qwen3"), FP8)
    torch.testing.assert_close(loaded_and_saved(tmp_path), tensors_in(tmp_path), rtol=0, atol=0)


@pytest.mark.parametrize("part", [None, "text_config"])
@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors"])
def test_other_methods_are_refused_by_name_from_the_config_alone(models, tmp_path, method, part):
    shutil.copy(models("gemma3") / "config.json", tmp_path)
    declare(tmp_path, {"quant_method": method}, part)
    with pytest.raises(PacelineError, match=f"quantised with {method}"):
        check_model(ModelConfig(name=str(tmp_path)))
    with pytest.raises(PacelineError, match=f"quantised with {method}"):
        configure(tmp_path)


@pytest.mark.parametrize("settings", [FP8, None])
def test_an_fp8_tensor_without_its_scales_is_refused(tmp_path, settings):
    to_fp8(save_tiny_model(tmp_path, "qwen3"))
    declare(tmp_path, settings)
    rewrite_tensors(tmp_path, lambda t: t.pop("model.layers.1.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(PacelineError, match=r"no model\.layers\.1\.mlp\.up_proj\.weight_scale_inv"):
        check_model(ModelConfig(name=str(tmp_path)))


@pytest.mark.parametrize("parts", [["up"], ["down"], ["gate", "up", "down"]])
@pytest.mark.parametrize("backend", ["transformers", pytest.param("megatron", marks=MEGATRON)])
def test_files_that_lack_one_experts_tensors_are_refused(tmp_path, backend, parts):
    save_tiny_model(tmp_path, "qwen3_moe")
    names = [f"model.layers.1.mlp.experts.2.{part}_proj.weight" for part in parts]
    rewrite_tensors(tmp_path, lambda tensors: [tensors.pop(name) for name in names])
    config, spec = configure(tmp_path, trainer={"backend": backend})
    with pytest.raises(PacelineError, match="the weights in"):
        host_copy(make_learner(config, spec, DEVICE).weights())
