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
