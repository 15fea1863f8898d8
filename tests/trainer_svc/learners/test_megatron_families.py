"""Transformers' layers in Megatron's learner, against eager Transformers on one rank."""

import dataclasses

import numpy as np
import pytest
import torch

from paceline.config.parallel import ParallelConfig
from paceline.errors import PacelineError
from paceline.models.moe import Routers
from paceline.models.saving import host_copy, save_model
from tests.support.groups import micro_batches, uneven_groups
from tests.support.learning import build, reference, train
from tests.support.megatron import (
    DENSE,
    SHAPES,
    loaded_names,
    on_ranks,
    save_models,
    splittable_model,
)
from tests.support.models import (
    DEVICE,
    configure,
    plain_logprobs,
    random_model,
    save_tiny_model,
    tensors_in,
)
from tests.support.steps import TEMPERATURE, distance, restore, saved, slot
from trainer_svc.learners.registry import choose_learner

pytestmark = pytest.mark.slow

LAYOUTS = {
    "one-rank": {},
    "tp2": {"tensor": 2},
    "dp2-ep2": {"expert": 2},
    "tp2-pp2-ep2": {"tensor": 2, "pipeline": 2, "expert": 2},
}
REPLAYED = "gpt_oss"
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "original_max_position_embeddings": 64}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "partial_rotary_factor": 0.5}


def forced_experts(length, model):
    """In the first layer, no token goes to the second expert-parallel rank."""
    later = model.config.get_text_config().num_hidden_layers - 1
    return np.array([[0, 1, *[n % 4, (n + 1) % 4] * later] for n in range(length)], np.uint8)


def replaying(model):
    routers = Routers(model)

    def force(_, inputs):
        routers.replay = torch.tensor(forced_experts(inputs[0].shape[1], model))

    model.register_forward_pre_hook(force)
    return model


def groups_with_experts(model):
    groups = uneven_groups()
    for one in groups:
        for index, c in enumerate(one.completions):
            experts = forced_experts(len(one.prompt.tokens) + len(c.tokens) - 1, model)
            one.completions[index] = dataclasses.replace(c, experts=experts.tobytes())
    return groups


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("families"))


@pytest.fixture(scope="module")
def checkpoints(folders):
    """The state of the Transformers learner after a step."""
    learners = {kind: build(folder, "transformers") for kind, folder in folders.items()}
    for learner in learners.values():
        train(learner, uneven_groups(1))
    return {kind: saved(learner) for kind, learner in learners.items()}


def step(learner, groups, lanes):
    """Returns the logprobs that this rank found, the gradient's norm and the gradient."""
    batches = micro_batches(groups, 20)
    outputs = learner.accumulate(batches[learner.dp_rank :: lanes])
    norm = learner.step(sum(len(c.tokens) for c in scored(groups)))
    return [one.logprobs for one in outputs], norm, slot(learner, "exp_avg")


def scored(groups):
    return [c for one in groups for c in one.completions if c.reward is not None]


def exercise(folders, checkpoints, parallel):
    settings = {f"{axis}_parallel": size for axis, size in dataclasses.asdict(parallel).items()}
    settings["recompute"] = parallel.pipeline > 1
    lanes, found = parallel.world_size // parallel.tensor // parallel.pipeline, {}
    for kind, folder in folders.items():
        learner = build(folder, "megatron", **settings)
        found[kind] = {"export": host_copy(learner.weights())}
        found[kind]["step"] = step(learner, uneven_groups(), lanes)
        restore(learner, checkpoints[kind])
        found[kind]["resumed"] = saved(learner), host_copy(learner.weights())
    learner = build(folders[REPLAYED], "megatron", router_replay=True, **settings)
    groups = groups_with_experts(splittable_model(REPLAYED))
    found[REPLAYED]["replayed"] = step(learner, groups, lanes)
    return found


def check_step(steps, model):
    """Compares each rank's result of `step`. Each logprob must come from at least one of them."""
    gradients = loaded_names(reference(model, uneven_groups())[1].items())
    _, norm, found = steps[0]
    assert distance(found, gradients) < 1e-4
    assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(gradients.values())), rel=1e-4)
    outputs = [one for logprobs, _, _ in steps for one in logprobs]
    for batch in micro_batches(uneven_groups(), 20):
        parts = batch.parts.items()
        pairs = [(prompt.tokens, one.tokens) for prompt, own in parts for one in own]
        expected = torch.cat([plain_logprobs(model, *pair, TEMPERATURE) for pair in pairs])
        assert any(one == pytest.approx(expected.tolist(), abs=1e-4) for one in outputs)


@pytest.mark.parametrize("kind", [kind for kind in SHAPES if kind not in DENSE])
def test_bfloat16_gradients_are_about_as_exact_as_transformers_own(folders, kind):
    """On a GPU this is the compiled path. Rounding can flip neither an expert nor a clip here."""
    model = replaying(splittable_model(kind))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    groups = groups_with_experts(model)
    for one in groups:
        for c in one.completions:
            c.logprobs[:] = plain_logprobs(model, one.prompt.tokens, c.tokens, TEMPERATURE).tolist()
    found = train(build(folders[kind], "megatron", "bfloat16", router_replay=True), groups)[2]
    expected, stock = (
        loaded_names(reference(one, groups)[1].items())
        for one in (model, replaying(splittable_model(kind).bfloat16()))
    )
    assert distance(found, expected) < 1.5 * distance(stock, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_family_learns_exports_and_resumes(project, folders, checkpoints, layout):
    parallel = ParallelConfig(**LAYOUTS[layout])
    folders = {k: v for k, v in folders.items() if k not in DENSE or parallel.expert == 1}
    if layout == "tp2":  # What it adds to the largest layout: whole experts, and the dense kind.
        folders = {kind: folders[kind] for kind in (REPLAYED, *DENSE)}
    ranks = on_ranks(project, parallel.world_size, exercise, folders, checkpoints, parallel)
    for kind, folder in folders.items():
        print(kind)
        check_step([rank[kind]["step"] for rank in ranks], splittable_model(kind))
        (exported := project.root / kind).mkdir()
        save_model(exported, configure(folder)[1], ranks[0][kind]["export"].items())
        assert distance(tensors_in(exported), tensors_in(folder)) == 0
        state, weights = ranks[0][kind]["resumed"]
        assert distance(state, checkpoints[kind]) == 0
        trained = {
            name: state.get(f"weights/{name}", t) for name, t in ranks[0][kind]["export"].items()
        }
        assert distance(weights, trained) == 0

    model = replaying(splittable_model(REPLAYED))
    check_step([rank[REPLAYED]["replayed"] for rank in ranks], model)


@pytest.mark.parametrize(("kind", "chosen"), [("qwen3", "megatron"), ("gpt_oss", "transformers")])
def test_on_one_gpu_auto_takes_megatron_only_with_its_own_layers(models, kind, chosen):
    assert choose_learner(*configure(models(kind)), torch.device("cuda"))[0] == chosen


@pytest.mark.parametrize(
    ("kind", "shape", "cause"),
    [
        ("nemotron_h", {"n_groups": 1}, r"does not divide the model's n_groups \(1\)"),
        ("glm4_moe", {"rope_parameters": LONG_ROPE}, "does not support this glm4_moe model, as"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(tmp_path, kind, shape, cause):
    save_tiny_model(tmp_path, kind, random_model(kind, **shape))
    with pytest.raises(PacelineError, match=cause):
        past_long_rope, trainer = {"max_length": 128}, {"tensor_parallel": 2}
        choose_learner(*configure(tmp_path, model=past_long_rope, trainer=trainer), DEVICE)
