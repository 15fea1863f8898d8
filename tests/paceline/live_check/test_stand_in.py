"""The small model of the live check, from configs of published sizes."""

import json

import pytest
import torch
import transformers

from paceline.config import load_config
from paceline.errors import PacelineError
from paceline.live_check import stand_in
from paceline.live_check.scratch import Scratch
from paceline.models import hf
from paceline.models.dims import ModelDims
from paceline.models.families.registry import families
from paceline.models.spec import ModelSpec
from paceline.models.validate import check_fit
from tests.support.models import tensors_in

MOE = {"num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 128, "num_key_value_heads": 4}


def layout(trainer, rollout):
    sections = {"model": {"name": "m"}, "data": {"train": "unused"}, "reward": "math"}
    return load_config(sections | {"trainer": trainer, "rollout": rollout})


@pytest.mark.parametrize(
    ("kind", "sizes", "trainer", "rollout"),
    [
        ("qwen2", {"num_attention_heads": 28, "num_key_value_heads": 4, "hidden_size": 3584},
         {"tensor_parallel": 4}, {}),
        ("llama", {"num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192},
         {"tensor_parallel": 8, "pipeline_parallel": 4}, {"tensor_parallel": 16}),
        ("qwen3_moe", MOE, {"tensor_parallel": 2, "expert_parallel": 32}, {"tensor_parallel": 4}),
        ("gpt_oss", {}, {"expert_parallel": 8}, {"tensor_parallel": 2}),
        ("deepseek_v3", {}, {"expert_parallel": 16}, {"tensor_parallel": 2}),
    ],
)  # fmt: skip
def test_for_gpus_it_can_be_timed_and_split_and_suits_their_kernels(kind, sizes, trainer, rollout):
    real, config = transformers.AutoConfig.for_model(kind, **sizes), layout(trainer, rollout)
    small = stand_in._config(real, config, stand_in._PARAMETERS_ON_GPUS).to_dict()
    check_fit(config, small)
    ours, theirs = ModelDims.of(small), ModelDims.of(real.to_dict())
    assert 1e8 < ours.parameters < 1e9
    assert ours.hidden % 128 == ours.ffn % (32 * config.rollout.tensor_parallel) == 0
    for kept in "layers", "head_size", "latent", "num_experts_per_tok":
        assert getattr(ours, kept) == getattr(theirs, kept)


@pytest.mark.slow
@pytest.mark.parametrize("kind", sorted(families()))
def test_every_family_has_one_that_builds(kind):
    sizes = {"layer_types": ["conv", "full_attention"] * 16} if kind == "lfm2_moe" else {}
    real = transformers.AutoConfig.for_model(kind, **sizes)
    config = stand_in._config(real, layout({}, {}), 0)
    spec = ModelSpec(None, type(real).from_dict(config.to_dict()), None, torch.bfloat16, 128)
    assert (
        0
        < sum(one.numel() for one in hf.empty_model(spec, torch.device("meta")).parameters())
        < 6e8
    )


def test_its_run_has_the_users_layout_and_nothing_else_of_theirs(project):
    project.set({"insight.wandb": "team/project", "trainer.prometheus": "127.0.0.1:9"})
    project.set({"trainer.ranks": 2, "trainer.warmup_steps": 50, "refit.transport": "grpc"})
    (scratch := Scratch(project.root / "it's a #scratch")).prepare(project.config(), on_gpus=False)
    own = load_config(scratch.config)
    assert (own.trainer.ranks, own.refit.transport, own.trainer.warmup_steps) == (2, "grpc", 0)
    assert not (own.insight.wandb or own.trainer.prometheus or project.folder.root.exists())
    assert own.run.dir.is_relative_to(scratch.root)
    tensors = tensors_in(scratch.model).values()
    assert len({tuple(one.flatten()[:8].tolist()) for one in tensors}) == len(tensors)


def test_its_adapters_do_not_start_from_those_of_the_real_model(project):
    project.set({"lora.rank": 4, "lora.start": "adapter"})
    (scratch := Scratch(project.root / "scratch")).prepare(project.config(), on_gpus=False)
    own = load_config(scratch.config).lora
    assert (own.rank, own.start) == (4, None)


def test_a_model_that_cannot_be_made_small_leaves_nothing(project):
    (project.root / "config.json").write_text(json.dumps({"model_type": "vit"}))
    project.set({"model.name": str(project.root)})
    with pytest.raises(PacelineError, match=r"cannot write a small model .* not a causal LM"):
        Scratch(project.root / "scratch").prepare(project.config(), on_gpus=False)
    assert not (project.root / "scratch").exists()
