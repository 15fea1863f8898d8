"""LoRA on several ranks, against peft on one."""

import pytest
import torch

from paceline.models.lora.peft_folder import write_adapters
from paceline.models.saving import host_copy
from tests.support.groups import micro_batches, uneven_groups
from tests.support.learning import build, reference
from tests.support.lora import (
    BASE,
    WITH_EXPERTS,
    layout_for,
    peft_gradients,
    random_adapters,
    with_peft,
)
from tests.support.megatron import SHAPES, on_ranks, splittable_model
from tests.support.models import random_model, save_tiny_model
from tests.support.steps import distance, restore, saved, slot

pytestmark = pytest.mark.slow

KL = 0.3
TARGETS = {"llama": ["k_proj", "up_proj", "o_proj"]}
SPLIT = {"tensor_parallel": 2, "pipeline_parallel": 2, "recompute": True}
LAYOUTS = {
    "fsdp2": (2, "transformers", {"qwen2": {"recompute": True}, "qwen3_moe": {}}),
    "megatron": (
        4,
        "megatron",
        {"qwen2": SPLIT, "llama": SPLIT}
        | {
            kind: SPLIT | {"expert_parallel": 2}
            for kind in ("gpt_oss", "nemotron_h", "deepseek_v3")
        },
    ),
}


def tiny_model(kind):
    return splittable_model(kind) if kind in SHAPES else random_model(kind)


def settings_for(kind):
    return {
        "rank": 8,
        "alpha": 12,
        "targets": TARGETS.get(kind, WITH_EXPERTS if kind in SHAPES else []),
    }


def exercise(root, ranks, backend, cases, trained):
    """Starts from one set of adapters, which is the KL's reference, and takes a step on another."""
    found = {}
    for kind, trainer in cases.items():
        lora = settings_for(kind) | {"start": root / kind / "start"}
        learner = build(root / kind, backend, kl=KL, lora=lora, ranks=ranks, **trainer)
        start = host_copy(learner.weights())
        restore(learner, saved(learner) | {f"weights/{n}": t for n, t in trained[kind].items()})
        batches = micro_batches(uneven_groups(), 20)
        lanes = ranks if backend == "transformers" else 1
        batches += [batches[0].blank()] * (-len(batches) % lanes)
        learner.accumulate(batches[learner.dp_rank :: lanes])
        scored = [c for one in uneven_groups() for c in one.completions if c.reward is not None]
        norm = learner.step(sum(len(c.tokens) for c in scored))
        held = sum({t.untyped_storage().data_ptr(): t.nbytes for t in learner.tensors()}.values())
        after = host_copy(learner.weights()), slot(learner, "weights")
        found[kind] = start, norm, slot(learner, "exp_avg"), after, held
    return found


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_gradient_is_pefts_in_each_layout(project, name):
    (ranks, backend, cases), root = LAYOUTS[name], project.root
    layouts, starts, trained = {}, {}, {}
    for kind in cases:
        save_tiny_model(root / kind, kind, tiny_model(kind))
        layouts[kind] = layout = layout_for(root / kind, **settings_for(kind))
        starts[kind], trained[kind] = random_adapters(layout, 0), random_adapters(layout, 1)
        write_adapters(root / kind / "start", layout, starts[kind], BASE)
    found, *_ = on_ranks(project, ranks, exercise, root, ranks, backend, cases, trained)
    for kind, (start, norm, gradients, after, held) in found.items():
        model, layout = tiny_model(kind), layouts[kind]
        policy, initial = (with_peft(model, layout, one[kind]) for one in (trained, starts))
        expected = peft_gradients(layout, reference(policy, uneven_groups(), KL, initial)[1])
        assert distance(start, starts[kind]) == 0, kind
        assert distance(gradients, expected) < 1e-3, kind
        total = float(torch.nn.utils.get_total_norm(expected.values()))
        assert norm == pytest.approx(total, rel=1e-3), kind
        assert distance(*after) == 0 < distance(after[0], trained[kind]), kind
        frozen = sum(parameter.nbytes for parameter in model.parameters())
        assert held < 0.6 * (frozen + 5 * sum(t.nbytes for t in start.values())), kind
