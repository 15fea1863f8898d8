import peft
import pytest
import torch

from paceline.errors import PacelineError
from paceline.models.hf import assign_weights, named_weights
from paceline.models.saving import host_copy
from tests.support.groups import micro_batches
from tests.support.models import random_model
from tests.support.steps import distance, padded, restore, sampled, saved, slot, step, updates_for

MAMBAS = ["nemotron_h", "falcon_h1", "bamba", "jamba", "mamba", "falcon_mamba"]
OTHERS = ["qwen2", "gpt2", "qwen2_moe", "qwen3_moe", "gemma2", "gemma3", "phimoe", "glm4_moe"]


@pytest.mark.parametrize("kind", OTHERS + MAMBAS)
async def test_engines_get_a_plain_model_that_computes_what_the_adapters_do(models, kind):
    updates, groups = updates_for(models(kind), {"lr": 1e-2}, lora={"rank": 4}), sampled(0)
    plain, learner = random_model(kind), updates.learner
    initial = host_copy(named_weights(plain))
    assert distance(host_copy(learner.weights()), initial) == 0
    await step(updates, groups)

    merged = host_copy(learner.weights())
    changed = {name for name in merged if not torch.equal(merged[name], initial[name])}
    assert changed and all(merged[name].ndim == 2 and "embed" not in name for name in changed)
    assert all("lora_" in name for name in saved(learner) if "/" in name)
    assert len(changed) == sum("lora_B" in name for name in slot(learner, "weights"))
    assign_weights(plain, merged.items())
    logprobs, _, mask = padded(plain, groups)
    (micro_batch,) = micro_batches(groups)
    assert learner.logprobs([micro_batch])[0] == pytest.approx(
        logprobs[mask > 0].detach().numpy(), abs=1e-4
    )


async def test_the_kl_reference_is_the_model_without_its_adapters(models):
    def build(kl):
        return updates_for(models(), {"lr": 1e-2}, lora={"rank": 4}, algorithm={"kl": kl})

    free, held, groups, model = build(0), build(0.5), sampled(0), random_model("qwen3")
    initial, _, mask = padded(model, groups)
    await step(free, groups)
    restore(held.learner, saved(free.learner))
    assign_weights(model, host_copy(held.learner.weights()).items())
    gap = (initial - padded(model, groups)[0])[mask > 0]
    extra = (await step(held, groups))[0] - (await step(free, groups))[0]
    assert extra == pytest.approx(0.5 * (gap.exp() - gap - 1).mean().item(), rel=1e-3)
    assert extra > 0.01


def test_targets_choose_the_layers_and_an_unknown_one_is_refused(models):
    learner = updates_for(models(), lora={"rank": 2, "targets": ["q_proj"]}).learner
    assert all("q_proj" in name for name in saved(learner) if "/" in name)
    with pytest.raises(PacelineError, match=r"lm_head is none of this model's layers: down_proj"):
        updates_for(models(), lora={"rank": 2, "targets": ["lm_head"]})


@pytest.mark.parametrize(("kind", "target"), [("nemotron_h", "out_proj"), ("mamba", "dt_proj")])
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
    merged = peft_folder(tmp_path / "in", target_modules=["v_proj"], use_rslora=use_rslora)
    updates = updates_for(models(), lora={"rank": 4, "start": tmp_path / "in"})
    torch.testing.assert_close(host_copy(updates.learner.weights()), merged)
    await step(updates, sampled(0))
    updates.learner.save_adapters(tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(random_model("qwen3"), tmp_path / "out")
    trained = host_copy(named_weights(loaded.merge_and_unload()))
    torch.testing.assert_close(host_copy(updates.learner.weights()), trained)
    assert distance(trained, merged) > 1e-3


async def test_the_kl_reference_keeps_the_adapters_that_the_run_started_from(models, tmp_path):
    def build(kl):
        lora = {"rank": 4, "start": tmp_path}
        return updates_for(models(), {"lr": 1e-2}, lora=lora, algorithm={"kl": kl})

    def logprobs(weights):
        assign_weights(model, weights.items())
        values, _, mask = padded(model, groups)
        return values[mask > 0].detach()

    groups, model = sampled(0), random_model("qwen3")
    initial = logprobs(peft_folder(tmp_path, target_modules=["v_proj"]))
    free, held = build(0), build(0.5)
    assert (await step(held, groups))[0] == pytest.approx((await step(free, groups))[0], abs=1e-6)
    gap = initial - logprobs(host_copy(held.learner.weights()))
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
