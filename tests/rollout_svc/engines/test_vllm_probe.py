"""The start-up probe stops a vLLM that would sample from other weights, and no sound one."""

import pytest
import torch

from paceline.errors import PacelineError
from rollout_svc.engines import registry
from rollout_svc.engines.vllm import engine as vllm_engine
from rollout_svc.engines.vllm.engine import VllmEngine
from tests.support.experts import random_mixture
from tests.support.models import random_model, save_tiny_model
from tests.support.rig import Rig

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def needs_vllm():
    pytest.importorskip("vllm")


def drop(monkeypatch, suffix, after):
    """Has vLLM's own loader pass over one tensor, once it has loaded `after` times."""
    build, calls = VllmEngine._on_built, []

    def building(engine, model, config):
        load = model.load_weights

        def forgetful(weights):
            calls.append(None)
            return load(w for w in weights if len(calls) <= after or not w[0].endswith(suffix))

        model.load_weights = forgetful
        build(engine, model, config)

    monkeypatch.setattr(VllmEngine, "_on_built", building)


@pytest.mark.vllm35
@pytest.mark.parametrize(
    ("suffix", "after", "cause"),
    [
        ("1.self_attn.q_norm.weight", 1, r"does not reach its model\.layers\.1\.self_attn\.q_norm"),
        ("1.mlp.down_proj.weight", 0, r"does not reach its model\.layers\.1\.mlp\.down_proj"),
        ("1.self_attn.q_norm.weight", 0, "its logprobs are"),
        ("self_attn.v_proj.weight", 1, "its logprobs are"),  # A part of a fused tensor.
    ],
)
def test_a_tensor_that_refits_do_not_reach_is_noticed(models, monkeypatch, suffix, after, cause):
    drop(monkeypatch, suffix, after)
    with pytest.raises(PacelineError, match=f"this qwen3 model: .*{cause}.*Try rollout.engine"):
        Rig(models("qwen3"), "qwen3", "vllm")


def test_replay_is_refused_if_vllm_reports_no_experts(models, monkeypatch):
    capturer = "vllm.model_executor.layers.fused_moe.routed_experts_capturer.RoutedExpertsCapturer"
    monkeypatch.setattr(f"{capturer}.capture", lambda *_: None)
    with pytest.raises(PacelineError, match="does not report the experts that it uses"):
        Rig(models("qwen3_moe"), "qwen3_moe", "vllm", reports_experts=True)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("vaultgemma", "it does not know VaultGemma"),
        ("phimoe", "its logprobs are"),  # vLLM never adds the bias of its head.
    ],
)
def test_under_auto_the_embedded_engine_takes_over(models, monkeypatch, caplog, kind, cause):
    monkeypatch.setattr(registry, "_choose", lambda _: ("vllm", "there is a GPU"))
    held, verify = [], vllm_engine.verify
    monkeypatch.setattr(
        vllm_engine, "verify", lambda *a: held.extend(a[0].model.parameters()) or verify(*a)
    )
    rig = Rig(models(kind), kind, "auto")
    assert cause in caplog.text and "The embedded engine takes its place" in caplog.text
    assert not any(parameter.numel() for parameter in held)
    rig.swap(0)
    assert all(rig.agrees(rig.gaps(sample, 0)) for sample in rig.sample(length=4))


@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("qwen3", {}, {"quantization": "fp8"}),
        ("qwen3_moe", {"num_experts": 16}, {"bf16": True, "reports_experts": True}),
    ],
)
def test_rounding_in_a_deep_model_raises_no_alarm(tmp_path, kind, shape, options):
    save_tiny_model(tmp_path, kind, random_model(kind, num_hidden_layers=24, **shape))
    assert isinstance(Rig(tmp_path, kind, "vllm", **options).engine, vllm_engine.VllmEngine)


def test_a_norm_that_vllm_has_and_never_uses_raises_no_alarm(tmp_path):
    layers = {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
    layers["layer_types"] = ["full_attention", "sliding_attention", "full_attention"]

    def make(kind, seed=0):
        return random_mixture(kind, seed, **layers)

    rig = Rig(save_tiny_model(tmp_path, "", make("gemma4_text")), "gemma4_text", "vllm", make=make)
    rig.swap(0)
    assert all(rig.agrees(rig.gaps(sample, 0)) for sample in rig.sample(length=4))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_vllms_routers_score_in_float32(models, kind):
    modules = dict(Rig(models(kind), kind, "vllm", bf16=True).engine.model.named_modules())
    router = next(one for name, one in modules.items() if name.endswith((".gate", ".router")))
    hidden = torch.ones(1, 128).to(router.weight)
    expected = router.weight.float().sum(1) + (0 if router.bias is None else router.bias)
    torch.testing.assert_close(router(hidden)[0].flatten(), expected)


def test_a_refit_that_lacks_a_tensor_is_refused(models):
    rig = Rig(models("qwen3"), "qwen3", "vllm")
    with pytest.raises(PacelineError, match=r"vLLM got no weights for model\.embed_tokens"):
        rig.engine.update_weights(rig.weights(0)[1:])
