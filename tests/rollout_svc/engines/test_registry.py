import pytest
import torch

from rollout_svc.engines import registry
from rollout_svc.engines.base import EngineConfig
from tests.support.models import configure, rewrite_config, save_tiny_model


@pytest.mark.parametrize(
    ("kind", "rollout", "has_vllm", "chosen"),
    [
        ("qwen3", {"kv_cache_gib": 1}, True, "transformers"),
        ("qwen3", {"tensor_parallel": 2}, True, "vllm"),
        ("qwen3_moe", {}, True, "transformers"),
        ("large", {}, True, "vllm"),
        ("large", {}, False, "transformers"),
        ("qwen3_moe", {"expert_parallel": 2}, True, "megatron"),
        ("bloom", {}, True, "vllm"),
    ],
)
def test_what_auto_takes_on_a_gpu(models, tmp_path, monkeypatch, kind, rollout, has_vllm, chosen):
    monkeypatch.setattr(registry, "is_installed", lambda _: has_vllm)
    if kind == "large":
        save_tiny_model(tmp_path, "qwen3_moe")
        rewrite_config(tmp_path, lambda config: config.update(moe_intermediate_size=1 << 21))
    config, spec = configure(tmp_path if kind == "large" else models(kind), rollout=rollout)
    assert registry._choose(EngineConfig(config.rollout, spec, torch.device("cuda")))[0] == chosen
