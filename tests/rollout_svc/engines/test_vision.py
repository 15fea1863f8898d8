"""Both vision-language families, in engines and in the learner, against stock Transformers."""

import numpy as np
import pytest
import torch

from paceline.models.chat import encode_with_images
from paceline.types import Group, Prompt
from tests.support.groups import completion, micro_batches
from tests.support.models import configure
from tests.support.rig import Rig
from tests.support.steps import distance, slot, start_ranks
from tests.support.vision import CELL, TOWERS, noise, random_vl_model, save_vl_model, stock_logprobs

slow = pytest.mark.slow

ROWS = [
    ("a<image>b<image>?", [noise(17, 50), noise(90, 70)]),
    ("no image", []),
    ("what is it?", [noise(40, 9)]),
]


@pytest.fixture(scope="module", params=TOWERS)
def family(request, tmp_path_factory):
    return request.param, save_vl_model(tmp_path_factory.mktemp("vl"), request.param)


@pytest.mark.parametrize(
    "engine", ["transformers", pytest.param("vllm", marks=[slow, pytest.mark.vllm35])]
)
def test_an_engine_matches_transformers_in_a_mixed_batch_and_after_a_refit(family, engine):
    name, folder = family
    rig = Rig(folder, name, engine, make=random_vl_model)
    for seed in 0, 1:  # The same images again, so a tower's output that was kept would show.
        rig.swap(seed)
        prompts = [encode_with_images(rig.spec, *row) for row in ROWS]
        futures = [rig.submit(ids, length=6, images=images)[1] for ids, images in prompts]
        model = rig.model(seed)
        for (ids, _), (_, files), future in zip(prompts, ROWS, futures, strict=True):
            for sample in future.result(200):
                expected = stock_logprobs(model, ids, files, sample.tokens, 0.7)
                assert rig.agrees((expected - torch.tensor(sample.logprobs)).abs())


def groups_of(folder):
    """The first completion holds the image token."""
    spec = configure(folder)[1]
    completions = [completion([5, CELL, 7], 1.0), completion([20, 21], 0.0)]
    prompts = (encode_with_images(spec, *row) for row in ROWS)
    return [Group(Prompt(0, 0, np.int32(ids), {}, seen), completions) for ids, seen in prompts]


def learn(folder, ranks, budget):
    """Returns the logprobs and the gradient."""
    learner = start_ranks(folder, {"backend": "transformers", "ranks": ranks, "betas": (0, 0.9)})
    found = np.concatenate(
        [p.logprobs for p in learner.accumulate(micro_batches(groups_of(folder), budget))]
    )
    learner.step(len(found))
    return found, slot(learner, "exp_avg")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_the_learner_matches_transformers_and_trains_the_tower(project, family, ranks):
    name, folder = family
    # On two ranks, a pack with no image runs beside one with images.
    logprobs, gradient = project.call(learn, folder, 2, 24) if ranks > 1 else learn(folder, 1, 999)
    model, parts, terms = random_vl_model(name), [], []
    for group, (_, files) in zip(groups_of(folder), ROWS, strict=True):
        for one, advantage in zip(group.completions, (0.5**0.5, -(0.5**0.5)), strict=True):
            parts.append(stock_logprobs(model, group.prompt.tokens, files, one.tokens, 0.7))
            ratio = (parts[-1] - torch.tensor(one.logprobs)).exp()
            term = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            terms.append(term.clamp(max=-3 * advantage) if advantage < 0 else term)
    assert logprobs == pytest.approx(torch.cat(parts).detach().numpy(), abs=2e-4)
    torch.cat(terms).mean().backward()
    assert distance(gradient, {n: p.grad for n, p in model.named_parameters()}) < 1e-3
    assert gradient["model.visual.patch_embed.proj.weight"].norm() > 0
