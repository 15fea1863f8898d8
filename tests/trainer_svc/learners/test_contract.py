"""The contract of `Learner`, against a plain, unpacked reference."""

import copy
import dataclasses
import math

import pytest
import torch
import transformers

from paceline.errors import PacelineError
from paceline.models.hf import named_weights
from paceline.models.saving import host_copy, save_model
from tests.support.groups import completion, group, micro_batches, uneven_groups
from tests.support.learning import build, reference, train
from tests.support.models import (
    DEVICE,
    ON_MEGATRON,
    configure,
    plain_logprobs,
    random_model,
    rewrite_tensors,
    save_tiny_model,
)
from tests.support.steps import TEMPERATURE, distance, restore, saved, slot
from trainer_svc.learners import logprobs as objective

MEGATRON = pytest.param("megatron", marks=pytest.mark.slow)


@pytest.fixture(params=["transformers", MEGATRON])
def backend(request):
    return request.param


@pytest.mark.parametrize("kind", ON_MEGATRON)
def test_loss_and_gradients_match_the_reference(models, backend, kind):
    loss, norm, gradients = train(build(models(kind), backend), uneven_groups())
    expected_loss, expected = reference(random_model(kind), uneven_groups())
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(expected.values())), rel=1e-4)
    assert distance(gradients, expected) < 1e-4


def test_sequences_that_begin_alike_get_the_gradients_that_they_would_have_apart(models, backend):
    replies = [[5, 6, 7, 2], [5, 6, 8, 2], [5, 6, 7, 2], [5, 6], [9]]
    groups = [
        group([1, 20, 21, *end], [completion(ids, n**1.5) for n, ids in enumerate(replies)])
        for end in ([30], [31, 32], [30, 5], [30])
    ]
    assert len(micro_batches(groups)[0].tree.inputs) == 18
    _, _, gradients = train(build(models(), backend), groups)
    assert distance(gradients, reference(random_model("qwen3"), groups)[1]) < 1e-4


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        ("transformers", "qwen2"),
        ("transformers", "mistral"),
        ("transformers", "gemma2"),
        pytest.param("transformers", "vaultgemma", marks=pytest.mark.gpu),
        pytest.param("megatron", "qwen3", marks=pytest.mark.slow),
    ],
)
def test_bfloat16_gradients_are_near_the_reference(models, monkeypatch, backend, kind):
    """On a GPU this is the flash and compiled path. The ratios are near 1, so none flips a clip."""
    monkeypatch.setitem(objective.LOGITS_PER_CHUNK, DEVICE.type, 64 * 20)
    model, groups = random_model(kind).bfloat16().float(), uneven_groups()
    with torch.no_grad():
        for one in groups:
            for c in one.completions:
                c.logprobs[:] = plain_logprobs(
                    model, one.prompt.tokens, c.tokens, TEMPERATURE
                ).numpy()
    _, _, gradients = train(build(models(kind), backend, "bfloat16"), groups)
    assert distance(gradients, reference(model, groups)[1]) < 0.06


@pytest.mark.parametrize(("budget", "count"), [(40, 2), (20, 4), (1, 8)])
def test_micro_batches_and_logit_chunks_do_not_change_the_gradient(
    models, monkeypatch, backend, budget, count
):
    monkeypatch.setitem(objective.LOGITS_PER_CHUNK, DEVICE.type, 64 * 5)
    assert len(micro_batches(uneven_groups(), budget)) == count
    _, _, gradients = train(build(models(), backend), uneven_groups(), budget)
    assert distance(gradients, reference(random_model("qwen3"), uneven_groups())[1]) < 1e-4


@pytest.mark.parametrize("kind", ["gemma2", "phimoe", "bloom"])
def test_capped_biased_and_unpacked_logits_come_in_chunks_too(models, monkeypatch, kind):
    monkeypatch.setitem(objective.LOGITS_PER_CHUNK, DEVICE.type, 64 * 5)
    learner, sizes = build(models(kind), "transformers"), []
    head = learner._model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    _, _, gradients = train(learner, uneven_groups())
    assert max(sizes) <= 64 * 5
    assert distance(gradients, reference(random_model(kind), uneven_groups())[1]) < 2e-4


@pytest.mark.parametrize("kind", ["qwen3", "nemotron_h"])
def test_recomputed_layers_see_the_batch_of_their_forward_pass(models, kind):
    learner = build(models(kind), "transformers", recompute=True)
    _, _, gradients = train(learner, uneven_groups(), budget=20)
    assert distance(gradients, reference(random_model(kind), uneven_groups())[1]) < 2e-4


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
def test_only_a_micro_batch_over_the_budget_is_recomputed(models, backend, kind):
    learner, passes = build(models(kind), backend, recompute="long", micro_batch_tokens=20), []
    mlp = next(one for name, one in learner._model.named_modules() if name.endswith("1.mlp"))
    mlp.register_forward_pre_hook(lambda *_: passes.append(None))
    _, _, gradients = train(learner, uneven_groups(), budget=20)
    assert distance(gradients, reference(random_model(kind), uneven_groups())[1]) < 2e-4
    are_long = [one.size > 20 for one in micro_batches(uneven_groups(), 20)]
    assert 0 < sum(are_long) < len(are_long) and len(passes) == len(are_long) + sum(are_long)


def test_the_kl_penalty_pulls_towards_the_initial_model(models, backend):
    learner, initial = build(models(), backend, kl=0.5), random_model("qwen3")
    train(learner, uneven_groups(1))
    moved = copy.deepcopy(initial)
    moved.load_state_dict(slot(learner, "weights"))
    loss, _, gradients = train(learner, uneven_groups())
    expected_loss, expected = reference(moved, uneven_groups(), 0.5, initial)
    assert expected_loss > reference(copy.deepcopy(moved), uneven_groups())[0] + 0.01
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert distance(gradients, expected) < 1e-4


def test_two_updates_match_torchs_clipped_adamw(models, backend):
    learner = build(models(), backend, betas=(0.9, 0.99), max_grad_norm=0.5, weight_decay=0.3)
    model = random_model("qwen3")
    before = host_copy(model.named_parameters())
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99))
    for seed in 0, 1:
        assert train(learner, uneven_groups(seed))[1] > 0.5
        reference(model, uneven_groups(seed))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    found = {name: tensor - before[name] for name, tensor in host_copy(learner.weights()).items()}
    assert distance(found, {n: p.detach() - before[n] for n, p in model.named_parameters()}) < 5e-3


def test_pad_ids_are_trained_in_a_completion_and_attended_to_in_a_prompt(models, backend):
    one = group([1, 2, 20], [completion([5, 6, 2])])
    found = build(models(), backend).accumulate(micro_batches([one]))[0].logprobs
    expected = plain_logprobs(random_model("qwen3"), [1, 2, 20], [5, 6, 2], TEMPERATURE)
    assert found == pytest.approx(expected.detach().numpy(), abs=1e-4)


def test_a_step_with_every_token_masked_is_harmless(models, backend):
    learner = build(models(), backend)
    before = slot(learner, "weights")
    assert micro_batches([group([1], [completion([5, 6], None), completion([7], None)])]) == []
    assert learner.step(0) == 0
    assert distance(slot(learner, "weights"), before) == 0


def test_updates_below_bfloat16s_resolution_add_up_and_survive_a_checkpoint(models, backend):
    learner, name = build(models(), backend, "bfloat16", lr=1e-4), "model.norm.weight"
    state = saved(learner) | {f"weights/{name}": torch.ones(128)}
    restore(learner, state)
    for step in range(100):
        if step == 50:
            state, learner = (
                saved(learner),
                build(models(), backend, "bfloat16", lr=1e-4),
            )
            restore(learner, state)
        model = learner._model
        norm = model.decoder.final_layernorm if backend == "megatron" else model.model.norm
        norm.weight.sum().backward()
        learner.step(1)
    assert slot(learner, "weights")[name] == pytest.approx(torch.full([128], 0.99), abs=1e-4)
    assert dict(learner.weights())[name].unique().tolist() == [torch.tensor(0.99).bfloat16().item()]


def test_a_non_finite_gradient_changes_nothing_and_does_not_linger(models, backend):
    learner = build(models(), backend)
    before, (micro_batch,) = saved(learner), micro_batches(uneven_groups())
    learner.accumulate(
        [dataclasses.replace(micro_batch, advantages=[math.nan] * len(micro_batch.advantages))]
    )
    assert math.isnan(learner.step(10))
    assert distance(saved(learner), before) == 0
    gradients = train(learner, uneven_groups())[2]
    assert distance(gradients, reference(random_model("qwen3"), uneven_groups())[1]) < 1e-4


@pytest.mark.parametrize("kind", ON_MEGATRON)
def test_the_export_is_bit_exact_and_has_a_head_only_when_untied(models, tmp_path, backend, kind):
    learner, original = build(models(kind), backend), random_model(kind)
    assert distance(host_copy(learner.weights()), host_copy(named_weights(original))) == 0
    assert ("lm_head.weight" in dict(learner.weights())) != original.config.tie_word_embeddings
    save_model(tmp_path, configure(models(kind))[1], learner.weights())
    loaded, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"),
        torch.tensor([[1, 7, 30]]),
    )
    assert torch.equal(loaded(ids).logits, original(ids).logits)


def test_either_learner_continues_from_a_saved_state(models, backend):
    first = build(models("qwen2"), backend, betas=(0.9, 0.99))
    second = build(models("qwen2"), "transformers", betas=(0.9, 0.99))
    third = build(models("qwen2"), backend, betas=(0.9, 0.99))
    train(first, uneven_groups(1))
    restore(second, saved(first))
    restore(third, saved(second))
    for learner in first, third:
        train(learner, uneven_groups(2))
    assert int(saved(third)["updates"]) == 2
    assert distance(saved(third), saved(first)) < (1e-3 if DEVICE.type == "cuda" else 1e-9)


def test_weights_that_lack_a_tensor_are_refused(models, tmp_path, backend):
    save_tiny_model(tmp_path, "qwen3")
    rewrite_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(PacelineError, match=r"lack lm_head\.weight"):
        build(tmp_path, backend)


@pytest.mark.parametrize(("kind", "named"), [("gemma", "gemma architecture"), ("gpt2", "gpt2")])
def test_megatron_refuses_what_its_mapping_lacks_by_name(models, kind, named):
    with pytest.raises(PacelineError, match=f"{named}.*trainer.backend=transformers"):
        build(models(kind), "megatron")
