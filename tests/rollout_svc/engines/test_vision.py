"""Image-text models, in engines and in the learner, against stock Transformers."""

import contextlib

import numpy as np
import pytest
import torch

from paceline.errors import PacelineError
from paceline.models.chat import encode_with_images
from paceline.models.saving import host_copy
from paceline.types import Group, Prompt
from tests.support.groups import completion, micro_batches
from tests.support.models import DEVICE, configure
from tests.support.rig import Rig
from tests.support.steps import distance, saved, slot, start_ranks
from tests.support.vision import CELL, kinds, noise, random_vl_model, save_vl_model, stock_logprobs

slow = pytest.mark.slow

ROWS = [
    ("a\n<image>b<image>?", [noise(17, 50), noise(90, 70)]),
    ("no image", []),
    ("what is it?", [noise(40, 9)]),
]


def check_engine(folder, kind, engine, bf16=False):
    save_vl_model(folder, kind)
    rig = Rig(folder, kind, engine, make=random_vl_model, bf16=bf16, images=True)
    for seed in 0, 1:  # The same images again, so a tower's output that was kept would show.
        rig.swap(seed)
        prompts = [encode_with_images(rig.spec, *row) for row in ROWS]
        futures = [rig.submit(ids, length=6, images=images)[1] for ids, images in prompts]
        model = rig.model(seed)
        for (ids, _), (_, files), future in zip(prompts, ROWS, futures, strict=True):
            for sample in future.result(200):
                expected = stock_logprobs(model, ids, files, sample.tokens, 0.7)
                assert rig.agrees((expected - torch.tensor(sample.logprobs)).abs())


@pytest.mark.parametrize("kind", kinds("qwen3_vl", "gemma3"))
def test_the_embedded_engine_matches_in_a_mixed_batch_and_after_a_refit(tmp_path, kind):
    check_engine(tmp_path, kind, "transformers")


@slow
@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "idefics3", "qwen3_5", "qwen3_vl"])
def test_the_embedded_engine_and_the_learner_stay_near_in_bf16(tmp_path, kind):
    """On a GPU this has compiled layers and CUDA graphs."""
    check_engine(tmp_path, kind, "transformers", bf16=True)
    groups, model = groups_of(tmp_path, ROWS), random_vl_model(kind)
    for group, (_, files) in zip(groups, ROWS, strict=True):
        for one in group.completions:  # With ratios near 1, rounding flips no clip.
            exact = stock_logprobs(model, group.prompt.tokens, files, one.tokens, 0.7)
            one.logprobs[:] = exact.tolist()
    found = learn(tmp_path, dtype="bfloat16", groups=groups)[1]
    expected, rounded = (
        stock(kind, tmp_path, dtype=dtype, groups=groups)[1]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert distance(found, expected) < 1.5 * distance(rounded, expected) + 0.03


@slow
@pytest.mark.vllm35
@pytest.mark.parametrize(
    "kind", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3", "internvl", "lfm2_vl"]
)
def test_vllm_matches_in_a_mixed_batch_and_after_a_refit(tmp_path, kind):
    check_engine(tmp_path, kind, "vllm", bf16=kind == "qwen3_5")  # Its kernels take no fp32.


@slow
@pytest.mark.vllm35
def test_vllm_attends_both_ways_within_an_image_or_refuses(tmp_path):
    refusal = pytest.raises(PacelineError, match="in one direction only")
    with contextlib.nullcontext() if DEVICE.type == "cuda" else refusal:
        check_engine(tmp_path, "gemma3", "vllm")


def groups_of(folder, rows):
    """The first completion holds the image token."""
    spec = configure(folder, model={"images": True})[1]
    replies = ([5, CELL, 7], 1.0), ([20, 21], 0.0)
    return [
        Group(Prompt(0, 0, np.int32(ids), {}, seen), [completion(*reply) for reply in replies])
        for ids, seen in (encode_with_images(spec, *row) for row in rows)
    ]


def learn(folder, rows=ROWS, ranks=1, rank=None, dtype="float32", groups=None):
    """Returns the logprobs, the gradient, the weights that were trained and those for engines."""
    trainer = {"backend": "transformers", "ranks": ranks, "betas": (0, 0.9), "recompute": ranks > 1}
    model = {"images": any(files for _, files in rows), "dtype": dtype}
    learner = start_ranks(folder, trainer, model=model, lora={"rank": rank})
    # On two ranks, a pack with no image runs beside one with images.
    packs = micro_batches(groups or groups_of(folder, rows), 999 if ranks == 1 else 24)
    found, trained = np.concatenate([p.logprobs for p in learner.accumulate(packs)]), saved(learner)
    learner.step(len(found))
    return found, slot(learner, "exp_avg"), trained, host_copy(learner.weights())


def stock(kind, folder, rows=ROWS, dtype=torch.float32, groups=None):
    """Returns the logprobs and the gradient of the whole model, a sequence at a time."""
    model, parts, terms = random_vl_model(kind).to(dtype), [], []
    for group, (_, files) in zip(groups or groups_of(folder, rows), rows, strict=True):
        for one, advantage in zip(group.completions, (0.5**0.5, -(0.5**0.5)), strict=True):
            parts.append(stock_logprobs(model, group.prompt.tokens, files, one.tokens, 0.7))
            ratio = (parts[-1] - torch.tensor(one.logprobs)).exp()
            term = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            terms.append(term.clamp(max=-3 * advantage) if advantage < 0 else term)
    torch.cat(terms).mean().backward()
    gradient = {n: 0 * p if p.grad is None else p.grad for n, p in model.named_parameters()}
    return pytest.approx(torch.cat(parts).detach().numpy(), abs=2e-4), gradient


def in_tower(names):
    return [name for name in names if "visual" in name or "vision" in name]


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [pytest.param(*one.values, 1, marks=one.marks) for one in kinds("qwen3_vl", "gemma3")]
    + [pytest.param(kind, 2, marks=slow) for kind in ("qwen3_vl", "gemma3")],
)
def test_the_learner_matches_and_trains_the_tower(project, kind, ranks):
    folder = save_vl_model(project.root / "vl", kind)
    logprobs, gradient, *_ = project.call(learn, folder, ROWS, 2) if ranks > 1 else learn(folder)
    expected_logprobs, expected = stock(kind, folder)
    assert logprobs == expected_logprobs
    assert distance(gradient, expected) < 1e-3
    # LLaVA reads its tower's last layer but one, so not every tensor there has a gradient.
    assert any(gradient[name].norm() > 0 for name in in_tower(gradient))


@pytest.mark.parametrize("kind", kinds("idefics3"))
def test_adapters_get_the_gradient_of_the_weights_that_they_adapt(tmp_path, kind):
    logprobs, gradient, before, _ = learn(save_vl_model(tmp_path, kind), rank=2)
    expected_logprobs, whole = stock(kind, tmp_path)
    expected = {}
    for name in filter(lambda name: "lora_B" in name, gradient):
        down = before[f"weights/{name.replace('lora_B', 'lora_A')}"]
        expected[name] = 2 * whole[name.replace("lora_B.default.", "")] @ down.T
    assert logprobs == expected_logprobs and in_tower(expected)
    assert distance({name: gradient[name] for name in expected}, expected) < 1e-3


@pytest.mark.parametrize(
    ("kind", "ranks"), [("gemma3", 1), ("idefics3", 1), pytest.param("gemma3", 2, marks=slow)]
)
def test_on_text_alone_the_tower_has_no_optimizer_state_and_stays_whole(project, kind, ranks):
    folder, rows = save_vl_model(project.root / "vl", kind), ROWS[1:2] * 2
    found = project.call(learn, folder, rows, 2) if ranks > 1 else learn(folder, rows)
    (logprobs, gradient, _, weights), (expected_logprobs, whole) = found, stock(kind, folder, rows)
    assert logprobs == expected_logprobs and not in_tower(gradient)
    assert distance(gradient, {name: one for name, one in whole.items() if one.any()}) < 1e-3
    initial = random_vl_model(kind).state_dict()
    assert all(torch.equal(weights[name], initial[name]) for name in in_tower(initial))
