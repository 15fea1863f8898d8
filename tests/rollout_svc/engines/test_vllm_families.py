"""vLLM loads saved models and takes refits, whatever a family's files look like."""

import pytest
import torch

from paceline.errors import PacelineError
from paceline.models.hf import load_model, named_weights
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.vllm.engine import VllmEngine
from tests.support.models import DEVICE, configure, random_model, save_tiny_model
from tests.support.rig import Rig
from tests.support.saved import FP8, declare, to_fp8, train_and_save

pytestmark = pytest.mark.slow


def dense(*kinds):
    """Only these run under vLLM 0.35 too, whose kernels for experts need a GPU."""
    return [pytest.param(kind, marks=pytest.mark.vllm35) for kind in kinds]


RENAMED = [*dense("gpt2", "gpt_neox", "gemma3"), "mixtral", "phimoe", "glm4_moe"]


@pytest.fixture(autouse=True)
def own_groups():
    """A dense model's process groups lack the one for experts."""
    pytest.importorskip("vllm.distributed").destroy_model_parallel()


def as_vllm_computes(kind, seed=0):
    """vLLM has no sliding window for Qwen2-MoE, and never adds the bias of PhiMoE's head."""
    shape = {"use_sliding_window": False} if kind == "qwen2_moe" else {}
    model = random_model(kind, seed, **shape)
    if kind == "phimoe":
        model.lm_head.bias.data.zero_()
    return model


def read_by_vllm(folder):
    """Returns the model that vLLM's own entry point loads."""
    import vllm

    llm = vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        language_model_only=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_seqs=4,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.01,
        distributed_executor_backend="uni",
    )
    return llm.apply_model(lambda model: model)[0]


@pytest.mark.parametrize("kind", [*RENAMED, *dense("gemma2"), "qwen2_moe"])
def test_every_refit_reaches_all_of_vllms_weights(tmp_path, kind):
    folder = save_tiny_model(tmp_path, kind, as_vllm_computes(kind))
    rig = Rig(folder, kind, "vllm", make=as_vllm_computes)
    for seed in 0, 1:
        rig.swap(seed)
        assert all(rig.agrees(rig.gaps(sample, seed)) for sample in rig.sample(length=4))


@pytest.mark.parametrize("kind", [*RENAMED, *dense("qwen3_5"), "qwen2_moe", "qwen3_5_moe"])
def test_vllm_reads_from_a_saved_model_what_a_refit_gives_it(models, tmp_path, kind):
    trained = train_and_save(models(kind), out := tmp_path / "out", dtype="bfloat16")
    config, spec = configure(models(kind), model={"dtype": "bfloat16"}, rollout={"max_running": 4})
    refitted = VllmEngine(EngineConfig(config.rollout, spec, DEVICE, True))
    refitted.update_weights(
        (name, tensor.detach().to(DEVICE)) for name, tensor in named_weights(trained)
    )
    found, expected = (dict(m.named_parameters()) for m in (read_by_vllm(out), refitted.model))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_refit_that_vllm_would_discard_is_refused(models):
    with pytest.raises(PacelineError, match=r"no weights for .* use rollout\.engine=transformers"):
        Rig(models("gpt_oss"), "gpt_oss", "vllm").swap(0)


@pytest.mark.vllm35
def test_vllm_takes_the_dequantised_weights_of_an_fp8_folder(tmp_path):
    to_fp8(save_tiny_model(tmp_path, "qwen3"))
    declare(tmp_path, FP8)
    model = load_model(configure(tmp_path)[1], torch.device("cpu"))
    plain = random_model("qwen3")
    plain.load_state_dict(model.state_dict())
    rig = Rig(tmp_path, "qwen3", "vllm", make=lambda *_: plain)
    rig.swap(0)
    assert all(rig.agrees(rig.gaps(sample, 0)) for sample in rig.sample(length=4))
