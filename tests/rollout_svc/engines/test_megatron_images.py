"""Image-text models in Megatron's learner and engines, against stock Transformers."""

import numpy as np
import pytest
import torch

from paceline.config.parallel import ParallelConfig
from paceline.models.chat import encode_with_images
from paceline.models.hf import named_weights
from paceline.models.saving import host_copy
from rollout_svc.engines.base import EngineConfig, Request
from rollout_svc.engines.registry import _build
from rollout_svc.engines.sampling_params import SamplingParams
from tests.rollout_svc.engines.test_vision import ROWS, groups_of, in_tower, stock
from tests.support.groups import micro_batches
from tests.support.megatron import on_ranks
from tests.support.models import DEVICE, configure
from tests.support.steps import distance, slot
from tests.support.vision import encoded, noise, random_vl_model, save_vl_model, stock_logprobs
from trainer_svc.learners.registry import make_learner

pytestmark = pytest.mark.slow

KINDS = "qwen2_5_vl", "qwen3_vl", "qwen3_5"
LAYOUTS = {"one-rank": {}, "tp2-pp2": {"tensor_parallel": 2, "pipeline_parallel": 2}}
TEXT = ROWS[1:2] * 2
# The first block of the KV cache ends within the image, and only the pixels tell these apart.
ALIKE = [
    ("c" * 55 + "<image>?", [file])
    for file in (noise(40, 40), encoded(np.zeros((40, 40, 3), np.uint8)), noise(40, 40))
]


def learn(folder, rows, layout):
    trainer = {"backend": "megatron", "betas": (0, 0.9), "max_grad_norm": 1e9} | layout
    config, spec = configure(
        folder, model={"images": rows is ROWS}, trainer=trainer, sampling={"temperature": 0.7}
    )
    learner = make_learner(config, spec, DEVICE)
    outputs = learner.accumulate(micro_batches(groups_of(folder, rows), 24))
    learner.step(5 * len(rows))
    return [one.logprobs for one in outputs], slot(learner, "exp_avg"), host_copy(learner.weights())


def worst_gap(kind, folder, rollout):
    config, spec = configure(folder, model={"images": True}, rollout=rollout)
    engine, gaps = _build(EngineConfig(config.rollout, spec, DEVICE, True)), []
    for seed, batches in enumerate([[ROWS], [ROWS, ALIKE]]):
        model = random_vl_model(kind, seed)
        engine.update_weights((n, t.detach().to(DEVICE)) for n, t in named_weights(model))
        for rows in batches:
            prompts = [encode_with_images(spec, *row) for row in rows]
            requests = [Request(p, [1, 2], SamplingParams(3, 0.7), images=i) for p, i in prompts]
            for request in requests:
                engine.add(request)
            while not all(request.is_finished for request in requests):
                engine.step().extend_samples()
            for request, (_, files) in zip(requests, rows, strict=True):
                for one in request.samples:
                    expected = stock_logprobs(model, request.prompt, files, one.tokens, 0.7)
                    gaps.append(expected.detach() - torch.tensor(one.logprobs))
    return float(torch.cat(gaps).abs().max())


def exercise(folders, layout):
    learned = {kind: learn(folder, ROWS, layout) for kind, folder in folders.items()}
    rollout = {"engine": "megatron", "max_running": 6} | layout
    gaps = {
        (kind, batching): worst_gap(kind, folder, rollout | {"batching": batching})
        for kind, folder in folders.items()
        for batching in ("dynamic", "static")
    }
    return learned, learn(folders["qwen3_vl"], TEXT, layout), gaps


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_family_learns_from_images_and_decodes_them(project, layout):
    folders = {kind: save_vl_model(project.root / kind, kind) for kind in KINDS}
    size = ParallelConfig.of(layout).world_size
    learned, on_text, gaps = on_ranks(project, size, exercise, folders, layout)[-1]
    for kind, (logprobs, gradient, _) in learned.items():
        expected_logprobs, expected = stock(kind, folders[kind])
        assert np.concatenate(logprobs) == expected_logprobs, kind
        assert distance(gradient, expected) < 1e-3, kind
    assert gaps == pytest.approx(dict.fromkeys(gaps, 0), abs=2e-4)

    _, gradient, weights = on_text
    whole, initial = stock("qwen3_vl", folders["qwen3_vl"], TEXT)[1], random_vl_model("qwen3_vl")
    assert distance(gradient, {name: one for name, one in whole.items() if one.any()}) < 1e-3
    assert all(torch.equal(weights[n], initial.get_parameter(n)) for n in in_tower(weights))
