"""Megatron trains, refits and samples each large family in bf16, over NCCL."""

import pytest
import torch

from tests.support.experts import random_mixture
from tests.support.history import check_history
from tests.support.megatron import SHAPES, splittable_model
from tests.support.models import DEVICE, save_tiny_model
from tests.support.probe import hold_out, perturb_in_place, probe
from tests.support.project import write_rows
from tests.support.vision import INTERLEAVED, MROPE, noise, random_vl_model, save_vl_model

pytestmark = pytest.mark.gpu

WITH_IMAGES, LATENT = ["qwen2_5_vl", "qwen3_vl"], ["deepseek_v3", "glm4_moe_lite"]
_NAMES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"


def widths(*sizes, **more):
    usual = {"vocab_size": 16384, "initializer_range": 0.02, "max_position_embeddings": 131072}
    return dict(zip(_NAMES, sizes, strict=True)) | usual | more


REAL_WIDTHS = {
    "gpt_oss": widths(2880, 2880, 64, 8, head_dim=64, sliding_window=128)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "qwen2_5_vl": widths(3584, 18944, 28, 4)
    | {"rope_parameters": MROPE | {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}},
    "qwen3_vl": widths(4096, 12288, 32, 8, head_dim=128)
    | {"rope_parameters": INTERLEAVED["rope_parameters"] | {"mrope_section": [24, 20, 20]}},
    "nemotron_h": widths(2688, 1856, 32, 2, head_dim=128, n_groups=8, ssm_state_size=128)
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_routed_experts": 128, "n_group": 1}
    | {"topk_group": 1, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712},
}
"""Of GPT-OSS-20B, Qwen2.5-VL-7B, Qwen3-VL-8B and Nemotron-3-Nano. They get two or three layers, a
small vocabulary and a small vision tower. The mixtures take 45 GiB."""


def check(project, kind, model):
    folder = project.root / kind
    if kind in WITH_IMAGES:
        save_vl_model(folder, kind, model)
        (project.root / "noise.png").write_bytes(noise(24, 40))
        rows = [{"prompt": f"{n}-{7 * n}?", "image": "noise.png"} for n in range(24)]
        write_rows(project.root / "pictures.jsonl", rows)
        project.set({"data": {"train": "pictures.jsonl", "eval": "pictures.jsonl"}})
    else:
        save_tiny_model(folder, kind, model)
        hold_out(project, 24)
    project.set(
        {"model": {"name": str(folder), "dtype": "bfloat16", "max_length": 256}}
        | {"sampling": {"max_new_tokens": 48}, "grpo.max_lag": 4, "run.checkpoint_every": 0}
        | {"trainer": {"backend": "megatron", "lr": 1e-6}, "refit.transport": "nccl"}
        | {"rollout": {"engine": "megatron", "max_running": 8}}
        | ({"rollout.batching": "static"} if kind in LATENT else {})
    )
    before, skipped, after = project.call(
        probe, project, False, perturb_in_place, beside=lambda: [project.replica()]
    )
    print(f"{kind}: token_mult_prob_error {before:.4f}, skipped {skipped:.3f}, then {after:.4f}")
    assert before < 1.05 and after < 1.05 and skipped > 1.2
    project.trainer("run.resume=true").finish()
    check_history(project)


@pytest.mark.parametrize("kind", [*SHAPES, *WITH_IMAGES])
def test_a_tiny_model_passes_the_probe_and_trains(project, kind):
    check(project, kind, (random_vl_model if kind in WITH_IMAGES else splittable_model)(kind))


@pytest.mark.parametrize("kind", REAL_WIDTHS)
def test_a_few_layers_of_real_width_pass_the_probe_and_train(project, kind):
    with DEVICE:
        build = random_vl_model if kind in WITH_IMAGES else random_mixture
        model = build(kind, **REAL_WIDTHS[kind]).bfloat16().cpu()
    torch.cuda.empty_cache()
    check(project, kind, model)
