import pytest
import torch

from rollout_svc.engines import registry
from rollout_svc.engines.base import EngineConfig
from tests.support.models import configure


@pytest.mark.parametrize(
    ("kind", "rollout", "has_vllm", "chosen"),
    [
        ("qwen3", {"kv_cache_gib": 1}, True, "transformers"),
        ("qwen3", {"tensor_parallel": 2}, True, "vllm"),
        ("qwen3_moe", {}, True, "vllm"),
        ("qwen3_moe", {}, False, "transformers"),
        ("qwen3_moe", {"expert_parallel": 2}, True, "megatron"),
        ("bloom", {}, True, "vllm"),
    ],
)
def test_what_auto_takes_on_a_gpu(models, monkeypatch, kind, rollout, has_vllm, chosen):
    monkeypatch.setattr(registry, "is_installed", lambda _: has_vllm)
    config, spec = configure(models(kind), rollout=rollout)
    assert registry._choose(EngineConfig(config.rollout, spec, torch.device("cuda")))[0] == chosen
