"""vLLM loads saved models and takes refits, whatever a family's files look like."""

import pytest
import torch

from paceline.models.hf import load_model, named_weights
from paceline.types import Version
from rollout_svc.engines.base import EngineConfig
from rollout_svc.engines.vllm.core import restoring_globals
from rollout_svc.engines.vllm.engine import VllmEngine, _max_running
from tests.support.experts import MIXTURES, random_mixture
from tests.support.models import DEVICE, configure, random_model, save_tiny_model
from tests.support.rig import Rig
from tests.support.saved import train_and_save

pytestmark = pytest.mark.slow


def dense(*kinds):
    """Only these run under vLLM 0.35 too, whose kernels for experts need a GPU."""
    return [pytest.param(kind, marks=pytest.mark.vllm35) for kind in kinds]


RENAMED = [*dense("gpt2", "gpt_neox", "gemma3"), "mixtral", "glm4_moe", "gpt_oss"]
DENSE = [*dense("gpt2", "gpt_neox", "gemma2", "gemma3", "olmo3", "smollm3", "qwen3_5"), "lfm2"]
PUBLISHED_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
PUBLISHED_LATENT |= {"v_head_dim": 128}
"""vLLM's GPU kernels for latent attention refuse tiny sizes."""


@pytest.fixture(autouse=True)
def own_groups():
    """A dense model's process groups lack the one for experts."""
    pytest.importorskip("vllm.distributed").destroy_model_parallel()


def as_vllm_computes(kind, seed=0):
    """vLLM fixes PhiMoE's jitter and drops its head's bias, and reads keys of LFM2's own."""
    phi = {"lm_head_bias": False, "router_jitter_noise": 0.01}
    shape = {"phimoe": phi, "lfm2": {"conv_dim": 128, "block_dim": 128}}.get(kind, {})
    if DEVICE.type == "cuda" and "kv_lora_rank" in MIXTURES.get(kind, {}):
        shape = PUBLISHED_LATENT
    return (random_mixture if kind in MIXTURES else random_model)(kind, seed, **shape)


@restoring_globals()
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


@pytest.mark.parametrize("kind", [*DENSE, *sorted({*MIXTURES} - {"jamba"})])
def test_every_refit_reaches_all_of_vllms_weights(tmp_path, monkeypatch, kind):
    """On a CPU, vLLM cannot run Jamba, and runs latent attention only as plain attention."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr("vllm.envs.VLLM_MLA_DISABLE", True, raising=False)
    folder = save_tiny_model(tmp_path, kind, as_vllm_computes(kind))
    has_delta_net = "linear_key_head_dim" in (folder / "config.json").read_text()
    rig = Rig(folder, kind, "vllm", kind in MIXTURES, as_vllm_computes, bf16=has_delta_net)
    for seed in 0, 1:
        rig.model(seed).save_pretrained(folder)  # A learner may load only a part of this.
        rig.runner.swap(named_weights(load_model(rig.spec, DEVICE)), Version("run", rig.version))
        assert all(rig.agrees(rig.gaps(sample, seed)) for sample in rig.sample(length=4))


@pytest.mark.parametrize("kind", [*RENAMED, *dense("qwen3_5"), "qwen2_moe", "qwen3_5_moe"])
def test_vllm_reads_from_a_saved_model_what_a_refit_gives_it(tmp_path, kind):
    folder = save_tiny_model(tmp_path, kind, as_vllm_computes(kind))
    trained = train_and_save(folder, out := tmp_path / "out", dtype="bfloat16")
    config, spec = configure(folder, model={"dtype": "bfloat16"}, rollout={"max_running": 4})
    refitted = VllmEngine(EngineConfig(config.rollout, spec, DEVICE, True))
    refitted.update_weights(
        (name, tensor.detach().to(DEVICE)) for name, tensor in named_weights(trained)
    )
    found, expected = (dict(m.named_parameters()) for m in (read_by_vllm(out), refitted.model))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [*dense("qwen3_5"), "falcon_h1"])
def test_a_recurrent_state_stays_in_float32_under_bf16(models, kind):
    layers = Rig(models(kind), kind, "vllm", bf16=True).engine.model.modules()
    dtypes = {layer.get_state_dtype() for layer in layers if hasattr(layer, "get_state_shape")}
    assert dtypes == {(torch.float32, torch.float32)}  # The first is the convolution's.


def test_a_hybrid_runs_no_more_sequences_than_its_cache_has_states_for(models):
    def max_running(kind):
        config, spec = configure(models(kind), rollout={"engine": "vllm", "kv_cache_gib": 2**-10})
        return _max_running(EngineConfig(config.rollout, spec, DEVICE))

    assert (max_running("mamba2"), max_running("llama")) == (22, 512)
