"""Every family against Transformers' eager attention: gradients, the saved model, and sampling."""

import dataclasses
import functools

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_LMS

from paceline.models.families.registry import families
from paceline.models.moe import Routers
from paceline.models.probe import probe
from paceline.models.saving import save_model
from paceline.types import Version
from tests.support.experts import MIXTURES, NEWER_MIXTURES, random_mixture
from tests.support.groups import uneven_groups
from tests.support.learning import build, reference, train
from tests.support.models import DEVICE, KINDS, configure, plain_logprobs, save_tiny_model
from tests.support.rig import PROMPT, Rig
from tests.support.steps import TEMPERATURE, distance

UNLISTED = ["bamba", "cohere2", "granite", "opt", "phimoe"]
"""No file describes these. They have a recurrence, scaled logits, or a bias on the head."""
SLOW_PATH = ["bailing_hybrid", "bloom", "falcon_mamba", "glm_moe_dsa", "jamba", "mamba", "mpt"]
NO_GRAPHS = [*SLOW_PATH, "phimoe"]
"""PhiMoE computes its rotary frequencies on the host, in every pass."""
FAMILIES = sorted({*families(), *UNLISTED, *SLOW_PATH, *NEWER_MIXTURES} & {*CAUSAL_LMS})
QUICK = {
    "bloom",
    "deepseek_v3",
    "gemma2",
    "gemma4_text",
    "gpt_oss",
    "lfm2",
    "nemotron_h",
    "qwen3_5",
}
CASES = [
    pytest.param(kind, marks=[] if kind in {*QUICK, *NEWER_MIXTURES} else pytest.mark.slow)
    for kind in FAMILIES
]


def save(folder, kind):
    is_mixture = kind in MIXTURES | NEWER_MIXTURES and kind not in KINDS
    return save_tiny_model(folder, kind, random_mixture(kind) if is_mixture else None)


def eager(folder, dtype):
    """Loads a model whose weights are rounded to `dtype`."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"]
    model.get_input_embeddings().padding_idx = None
    return model


def replaying(model, chosen):
    """Takes the experts of each sequence, by its tokens."""
    routers = Routers(model)

    def force(_, inputs):
        routers.replay = chosen[tuple(inputs[0][0].tolist())].flatten(1)

    model.register_forward_pre_hook(force)
    return model


def sample_after_a_refit(rig, initial, learner):
    """Returns the samples of ragged groups, whose longest prompt is prefilled in chunks."""
    for number, weights in enumerate([initial, learner.weights()]):
        rig.version = number
        rig.runner.swap(weights, Version("run", number))
        futures = [rig.submit(PROMPT[:n], seeds=[1, 2], length=n // 9 + 3)[1] for n in (1, 9, 70)]
        samples = [sample for future in futures for sample in future.result(200)]
    return samples


def run_contract(tmp_path, kind, dtype):
    """Trains a step and refits. Returns the gradients' error, the logprobs' errors, and the rig."""
    folder, groups = save(tmp_path / "initial", kind), uneven_groups()
    model, is_sparse = eager(folder, dtype).float(), configure(folder)[1].dims.experts
    replays = bool(is_sparse) and dtype == "bfloat16" and kind not in SLOW_PATH
    learner = build(folder, "transformers", dtype, lr=1e-2, router_replay=replays)
    routers, chosen = Routers(model) if replays else None, {}
    initial = [(name, tensor.clone()) for name, tensor in learner.weights()]
    for group in groups:  # With ratios near 1, rounding flips no clip.
        for index, one in enumerate(group.completions):
            exact = plain_logprobs(model, group.prompt.tokens, one.tokens, TEMPERATURE)
            one.logprobs[:] = exact.detach().numpy()
            if routers:  # Nor an expert, which would be a third of so small a batch's gradient.
                chosen[*group.prompt.tokens, *one.tokens] = own = routers.chosen()
                experts = own[:-1].numpy().tobytes()
                group.completions[index] = dataclasses.replace(one, experts=experts)
    gradients, expected = train(learner, groups)[2], reference(model, groups)[1]
    assert not any(expected[name].any() for name in expected.keys() - gradients.keys())
    error = distance(gradients, {name: expected[name] for name in gradients})
    if dtype == "bfloat16":  # What counts is the error beyond that of Transformers' own rounding.
        stock = replaying(eager(folder, dtype), chosen) if replays else eager(folder, dtype)
        error -= 1.5 * distance(reference(stock, groups)[1], expected)

    (saved := tmp_path / "saved").mkdir()
    save_model(saved, configure(folder, model={"dtype": dtype})[1], learner.weights())
    models = functools.cache(lambda _, seed: eager([folder, saved][seed], dtype))
    rig = Rig(
        folder, kind, "transformers", make=models, bf16=dtype != "float32", max_batch_tokens=40
    )
    samples = sample_after_a_refit(rig, initial, learner)
    stale, gaps = (torch.cat([rig.gaps(sample, seed) for sample in samples]) for seed in (0, 1))
    assert stale.mean() > 3 * gaps.mean()  # Or else a skipped refit would pass.
    return error, gaps, rig


@pytest.mark.parametrize("kind", CASES)
def test_a_family_trains_saves_and_samples_as_transformers_does(tmp_path, kind):
    error, gaps, rig = run_contract(tmp_path, kind, "float32")
    assert probe(rig.spec).is_packed == (kind not in SLOW_PATH)
    assert error < 2e-4 and gaps.max() < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("kind", FAMILIES if DEVICE.type == "cuda" else sorted(QUICK))
def test_a_family_stays_near_in_bf16_and_decodes_in_graphs_on_a_gpu(tmp_path, kind):
    error, gaps, rig = run_contract(tmp_path, kind, "bfloat16")
    assert DEVICE.type == "cpu" or kind in NO_GRAPHS or rig.engine.uses_graphs
    assert error < 0.03
    assert gaps.median() < 0.05  # Rounding may send a token or two to another expert.
