"""The embedded engine, and the sampler that Megatron's engines share with it."""

import concurrent.futures
import math

import pytest
import torch

from paceline.models import patches
from paceline.models.hf import assign_weights, empty_model, load_model, named_weights
from rollout_svc.engines.sampling import sample_inverse_cdf
from tests.support.models import DEVICE, configure, random_model
from tests.support.rig import PROMPT


def draw(logits, uniforms, temperature=1.0):
    logits, uniforms = torch.as_tensor(logits), torch.as_tensor(uniforms, dtype=torch.float64)
    temperatures = torch.full([len(logits)], temperature)
    found = sample_inverse_cdf(*(t.to(DEVICE) for t in (logits, temperatures, uniforms)))
    return [t.tolist() for t in found]


def test_the_embedded_engine_applies_the_temperature_to_its_logprobs():
    assert draw([[2.0, 1, 0]], [0.1], 0.5) == [[0], [pytest.approx(-0.142932, abs=1e-6)]]


def test_the_embedded_engine_never_draws_an_impossible_token():
    assert draw([[-math.inf, 1, -math.inf]] * 2, [0, 1 - 1e-16]) == [[1, 1], [0, 0]]


@pytest.mark.parametrize("size", [5, 256, 1000])
def test_a_draw_is_where_its_point_falls_in_the_whole_running_sum(size):
    torch.manual_seed(0)
    logits, points = 3 * torch.randn(300, size), torch.rand(300, 1, dtype=torch.float64)
    logits[:, 100:400] = -math.inf  # Whole blocks of them, and parts of others.
    expected = torch.searchsorted(logits.double().softmax(1).cumsum(1), points)
    tokens, logprobs = draw(logits, points[:, 0])
    assert tokens == expected[:, 0].tolist()
    assert torch.allclose(
        torch.tensor(logprobs), logits.log_softmax(1).gather(1, expected)[:, 0], atol=1e-5
    )


def test_a_head_is_tied_even_while_another_thread_loads_a_model(models):
    spec = configure(models("llama"))[1]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        built = [pool.submit(make, spec, DEVICE) for make in [load_model, empty_model] * 10]
    assert all(f.result().lm_head.weight is f.result().model.embed_tokens.weight for f in built)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3_moe"])
@torch.no_grad()
def test_merged_projections_compute_the_same_and_follow_a_refit(kind):
    model, refitted, tokens = random_model(kind), random_model(kind, 1), torch.tensor([PROMPT])
    replacements = patches.merged_projections(model)
    assign_weights(model, named_weights(refitted))
    with patches.replaced(replacements):
        assert torch.allclose(model(tokens).logits, refitted(tokens).logits, atol=1e-5)
    assert model.state_dict().keys() == refitted.state_dict().keys()
