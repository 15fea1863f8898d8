import peft
import pytest
import safetensors.torch
import torch

from paceline.errors import PacelineError
from paceline.models.hf import empty_model, named_weights
from paceline.models.lora.layout import B
from paceline.models.lora.peft_folder import write_adapters
from paceline.models.lora.targets import _hollow
from paceline.models.saving import host_copy
from tests.support.experts import random_mixture
from tests.support.groups import micro_batches, uneven_groups
from tests.support.learning import build, reference, train
from tests.support.lora import (
    BASE,
    WITH_EXPERTS,
    layout_for,
    peft_gradients,
    random_adapters,
    with_peft,
)
from tests.support.models import configure, random_model, save_tiny_model
from tests.support.steps import distance, padded, restore, sampled, saved, step, updates_for
from trainer_svc.checkpoint.merging import merged_weights
from trainer_svc.checkpoint.resume import check_same_adapters

MIXTURES = ["qwen3_moe", "glm4_moe", "gpt_oss", "nemotron_h"]
MAMBAS = ["nemotron_h", "falcon_h1", "bamba", "jamba", "mamba", "falcon_mamba"]
OTHERS = ["qwen2", "gpt2", "qwen2_moe", "qwen3_moe", "gemma2", "gemma3", "phimoe", "glm4_moe"]
OTHERS += ["gpt_oss"]


def merged(folder, learner, **lora):
    factors = host_copy(learner.weights())
    return dict(merged_weights(configure(folder)[1], layout_for(folder, **lora), factors))


@pytest.mark.parametrize("kind", OTHERS + MAMBAS)
def test_every_gradient_is_pefts_and_the_merged_model_computes_the_same(models, tmp_path, kind):
    lora = {"rank": 8, "alpha": 6, "targets": WITH_EXPERTS if kind in MIXTURES else []}
    layout, plain = layout_for(models(kind), **lora), random_model(kind)
    factors = random_adapters(layout, 0)
    write_adapters(tmp_path, layout, factors, BASE)
    learner = build(models(kind), "transformers", lora=lora | {"start": tmp_path})
    assert distance(host_copy(learner.weights()), factors) == 0
    loss, gradients = reference(with_peft(plain, layout, factors), uneven_groups())
    found_loss, _, found = train(learner, uneven_groups())
    assert found_loss == pytest.approx(loss, abs=1e-4)
    assert distance(found, peft_gradients(layout, gradients)) < 1e-3

    plain.load_state_dict(merged(models(kind), learner, **lora), strict=False)
    logprobs, _, mask = padded(plain, groups := sampled(0))
    assert learner.logprobs(micro_batches(groups))[0] == pytest.approx(
        logprobs[mask > 0].detach().numpy(), abs=2e-4
    )


def test_a_router_takes_an_adapter_in_bfloat16_too(tmp_path):
    save_tiny_model(tmp_path, "gemma4_text", random_mixture("gemma4_text"))
    learner = build(tmp_path, "transformers", "bfloat16", lora={"rank": 8, "targets": ["proj"]})
    gradients = train(learner, uneven_groups())[2]
    assert [one.any() for name, one in gradients.items() if name.endswith(B)] == [True, True]


def test_fresh_adapters_leave_the_model_as_it_was(models):
    learner = updates_for(models(), lora={"rank": 4}).learner
    assert all(factor.any() != name.endswith(B) for name, factor in learner.weights())
    initial = host_copy(named_weights(random_model("qwen3")))
    assert distance(merged(models(), learner, rank=4), initial) == 0


def test_a_merge_in_bfloat16_keeps_an_update_of_far_under_a_rounding_step(models):
    spec, layout = configure(models(), model={"dtype": "bfloat16"})[1], layout_for(models(), rank=4)
    factors = {name: factor / 30 for name, factor in random_adapters(layout, 0).items()}
    frozen = dict(named_weights(random_model("qwen3").bfloat16().float()))
    exact = with_peft(random_model("qwen3").bfloat16().float(), layout, factors).merge_and_unload()

    def kept(weights):
        """The share of the update that is there, along the update's own direction."""
        names = [target.weight for target in layout.targets]
        found, wanted = (
            torch.cat([(one[name].float() - frozen[name]).flatten() for name in names])
            for one in (weights, exact.state_dict())
        )
        return float((found @ wanted / wanted.square().sum()).detach())

    stored = dict(merged_weights(spec, layout, factors))
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}
    assert kept(stored) == pytest.approx(1, abs=0.03)
    assert kept({name: tensor.bfloat16() for name, tensor in exact.state_dict().items()}) < 0.4


async def test_the_kl_reference_is_the_model_without_its_adapters(models):
    def build(kl):
        return updates_for(models(), {"lr": 1e-2}, lora={"rank": 4}, algorithm={"kl": kl})

    free, held, groups, model = build(0), build(0.5), sampled(0), random_model("qwen3")
    initial, _, mask = padded(model, groups)
    await step(free, groups)
    restore(held.learner, saved(free.learner))
    model.load_state_dict(merged(models(), held.learner, rank=4))
    gap = (initial - padded(model, groups)[0])[mask > 0]
    extra = (await step(held, groups))[0] - (await step(free, groups))[0]
    assert extra == pytest.approx(0.5 * (gap.exp() - gap - 1).mean().item(), rel=1e-3)
    assert extra > 0.01


def test_targets_choose_the_layers_and_an_unknown_one_is_refused(models):
    learner = updates_for(models(), lora={"rank": 2, "targets": ["q_proj"]}).learner
    assert all("q_proj" in name for name in saved(learner) if "/" in name)
    with pytest.raises(PacelineError, match=r"lm_head is none of this model's layers: down_proj"):
        updates_for(models(), lora={"rank": 2, "targets": ["lm_head"]})
    with pytest.raises(PacelineError, match="experts is none of this model's layers"):
        updates_for(models(), lora={"rank": 8, "targets": ["experts"]})


def test_finding_the_targets_lays_out_no_matrix(models):
    spec = configure(models(), model={"dtype": "bfloat16"})[1]
    for weight in _hollow(empty_model(spec, torch.device("meta"))).parameters():
        assert weight.untyped_storage().nbytes() == 4 * weight.shape[-1]


def test_a_resume_that_would_drop_an_adapter_is_refused(models, tmp_path):
    state = saved(updates_for(models(), lora={"rank": 2}).learner)
    safetensors.torch.save_file(state, tmp_path / "state.safetensors")
    check_same_adapters(*configure(models(), lora={"rank": 2, "targets": ["q_proj"]}), tmp_path)
    state = {name: tensor + 1 for name, tensor in state.items()}  # Now the adapters act.
    safetensors.torch.save_file(state, tmp_path / "state.safetensors")
    check_same_adapters(*configure(models(), lora={"rank": 2}), tmp_path)
    with pytest.raises(PacelineError, match=r"down_proj.* can no longer be trained"):
        check_same_adapters(*configure(models(), lora={"rank": 2, "targets": ["q_proj"]}), tmp_path)


def test_each_expert_has_an_adapter_only_when_asked(models):
    assert not layout_for(models("qwen3_moe"), rank=8).has_experts
    shapes = layout_for(models("qwen3_moe"), rank=8, targets=["experts"]).shapes
    assert list(shapes.values()) == [(4, 8, 128), (4, 64, 8), (4, 8, 32), (4, 128, 8)] * 2


@pytest.mark.parametrize(
    ("kind", "target"), [("nemotron_h", "out_proj"), ("mamba", "dt_proj"), ("jamba", "lm_head")]
)
def test_a_target_whose_adapter_the_model_would_pass_by_is_refused(models, kind, target):
    with pytest.raises(PacelineError, match=f"lora.targets: {target} .* can take an adapter"):
        updates_for(models(kind), lora={"rank": 2, "targets": [target]})


def peft_folder(folder, **settings):
    """Returns the weights that peft's own adapters stand for, once it has saved them."""
    config = peft.LoraConfig(r=4, lora_alpha=3, init_lora_weights=False, **settings)
    model = peft.get_peft_model(random_model("qwen3"), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return host_copy(named_weights(model.merge_and_unload()))


@pytest.mark.parametrize("use_rslora", [False, True])
async def test_a_run_starts_from_a_peft_folder_and_leaves_one(models, tmp_path, use_rslora):
    start = peft_folder(tmp_path / "in", target_modules=["v_proj"], use_rslora=use_rslora)
    updates = updates_for(models(), lora={"rank": 4, "start": tmp_path / "in"})
    torch.testing.assert_close(merged(models(), updates.learner, rank=4), start)
    await step(updates, sampled(0))
    layout, factors = layout_for(models(), rank=4), dict(updates.learner.weights())
    write_adapters(tmp_path / "out", layout, factors, updates.config.model)
    loaded = peft.PeftModel.from_pretrained(random_model("qwen3"), tmp_path / "out")
    trained = host_copy(named_weights(loaded.merge_and_unload()))
    torch.testing.assert_close(merged(models(), updates.learner, rank=4), trained)
    assert distance(trained, start) > 1e-3


async def test_the_kl_reference_keeps_the_adapters_that_the_run_started_from(models, tmp_path):
    def build(kl):
        lora = {"rank": 4, "start": tmp_path}
        return updates_for(models(), {"lr": 1e-2}, lora=lora, algorithm={"kl": kl})

    def logprobs(weights):
        model.load_state_dict(weights)
        values, _, mask = padded(model, groups)
        return values[mask > 0].detach()

    groups, model = sampled(0), random_model("qwen3")
    initial = logprobs(peft_folder(tmp_path, target_modules=["v_proj"]))
    free, held = build(0), build(0.5)
    assert (await step(held, groups))[0] == pytest.approx((await step(free, groups))[0], abs=1e-6)
    gap = initial - logprobs(merged(models(), held.learner, rank=4))
    restore(free.learner, saved(held.learner))
    extra = (await step(held, groups))[0] - (await step(free, groups))[0]
    assert extra == pytest.approx(0.5 * (gap.exp() - gap - 1).mean().item(), rel=1e-3)
    assert extra > 0.01


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        ({}, {"rank": 2}, "set lora.rank=4"),
        ({}, {"targets": ["q_proj"]}, "fits .*v_proj"),
        ({"use_dora": True}, {}, "uses use_dora"),
        ({}, {"start": "nowhere"}, "has no adapter_config.json"),
    ],
)
def test_a_peft_folder_that_does_not_fit_is_refused(models, tmp_path, theirs, ours, cause):
    peft_folder(tmp_path, target_modules=["v_proj"], **theirs)
    with pytest.raises(PacelineError, match=f"lora.start: .*{cause}"):
        updates_for(models(), lora={"rank": 4, "start": tmp_path} | ours)
