"""The refit probe, for every pair of learner and engine."""

import pytest
import torch

from tests.support.history import check_history
from tests.support.models import save_tiny_model
from tests.support.probe import LIMIT, hold_out, perturb_in_place, probe

slow, gpu = pytest.mark.slow, pytest.mark.gpu


@pytest.mark.parametrize(
    ("backend", "engine", "kind"),
    [
        ("transformers", "transformers", "qwen3"),
        pytest.param("transformers", "vllm", "llama", marks=slow),
        pytest.param("megatron", "transformers", "qwen2", marks=slow),
        pytest.param("megatron", "vllm", "qwen3", marks=slow),
    ],
)
async def test_the_probe_passes_and_fails_if_the_refit_is_skipped(
    project, models, backend, engine, kind
):
    hold_out(project, 12)
    project.set(
        {"model.name": str(models(kind)), "trainer.backend": backend, "rollout.engine": engine}
    )
    before, skipped, after = await probe(project)
    print(f"token_mult_prob_error {before:.6f}, skipped {skipped:.3f}, refitted {after:.6f}")
    assert before < LIMIT and after < LIMIT
    assert skipped > 1.2


@pytest.mark.parametrize(
    ("backend", "engine", "lora"),
    [
        ("transformers", "transformers", 4),
        pytest.param("transformers", "vllm", 4, marks=slow),
        pytest.param("megatron", "transformers", None, marks=slow),
    ],
)
async def test_the_probe_passes_under_top_k_and_top_p_and_with_lora(project, backend, engine, lora):
    hold_out(project, 12)
    project.set({"trainer.backend": backend, "rollout.engine": engine, "lora.rank": lora})
    project.set({"sampling.top_k": 12, "sampling.top_p": 0.8})
    before, skipped, after = await probe(project)
    assert before < LIMIT and after < LIMIT and skipped > 1.1


AT_THE_HEADLINE_SHAPE = {
    "vllm": {"rollout.engine": "vllm"},
    "vllm-by-turns": {"rollout.engine": "vllm", "rollout.colocate": "turns"},
    "vllm-fp8": {"rollout.engine": "vllm", "rollout.quantization": "fp8"},
    "dynamic": {"rollout.engine": "megatron"},
    "dynamic-by-turns": {"rollout.engine": "megatron", "rollout.colocate": "turns"},
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    from benchmarks.workload import random_model

    folder = save_tiny_model(tmp_path_factory.mktemp("large"), "qwen2", random_model())
    torch.cuda.empty_cache()
    return folder


@gpu
@pytest.mark.parametrize("case", AT_THE_HEADLINE_SHAPE)
def test_the_probe_and_a_run_pass_over_nccl_at_the_headline_shape(project, large, case):
    hold_out(project, 24)
    project.set(
        AT_THE_HEADLINE_SHAPE[case]
        | {"model.name": str(large), "model.max_length": 512, "sampling.max_new_tokens": 128}
        | {"trainer.backend": "megatron", "trainer.micro_batch_tokens": 2048, "trainer.lr": 1e-6}
        | {"rollout.max_running": 32, "refit.transport": "nccl", "run.checkpoint_every": 0}
    )
    before, skipped, after = project.call(
        probe, project, False, perturb_in_place, beside=lambda: [project.replica()]
    )
    print(f"token_mult_prob_error {before:.4f}, skipped {skipped:.3f}, refitted {after:.4f}")
    assert "fp8" in case or (before < 1.05 and after < 1.05)
    assert skipped > after + 0.2
    project.trainer("run.resume=true").finish()
    check_history(project)
