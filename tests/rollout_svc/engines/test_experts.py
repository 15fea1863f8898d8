"""Engines report the experts that they chose, and learners can replay them."""

import dataclasses

import numpy as np
import pytest
import torch

from paceline.errors import PacelineError
from paceline.models.moe import Routers
from paceline.types import Completion, Version
from tests.support.experts import MIXTURES, random_mixture
from tests.support.groups import group, micro_batches
from tests.support.models import DEVICE, configure, random_model, save_tiny_model
from tests.support.rig import PROMPT, Rig
from trainer_svc.learners.registry import make_learner

slow = pytest.mark.slow


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=slow)])
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen2_moe"])  # The second has a dense layer.
def test_an_engine_reports_the_experts_of_every_token_that_it_read(tmp_path, kind, engine):
    save_tiny_model(tmp_path, kind, random_mixture(kind))
    rig = Rig(tmp_path, kind, engine, reports_experts=True, make=random_mixture)
    for seed in 0, 1:
        rig.swap(seed)
        routers = Routers(rig.model(seed))
        futures = [rig.submit(PROMPT[:length], length=4)[1] for length in (72, 5, 72)]
        for sample in (sample for future in futures for sample in future.result(200)):
            assert rig.agrees(rig.gaps(sample, seed))
            expected = routers.chosen()[:-1].sort().values.numpy()
            found = np.sort(np.frombuffer(sample.experts, np.uint8).reshape(expected.shape))
            assert (found == expected).mean() > (0.999 if rig.is_exact else 0.9)


@pytest.mark.parametrize("backend", ["transformers", pytest.param("megatron", marks=slow)])
def test_a_learner_follows_the_experts_that_it_is_given(models, backend):
    rig = Rig(models("qwen3_moe"), "qwen3_moe", "transformers", reports_experts=True)
    rig.swap(0)
    own = [Completion.of(s, "", (s.seed, {}), "length") for s in rig.sample(PROMPT[:9], length=5)]
    others = [dataclasses.replace(c, experts=bytes((e + 1) % 4 for e in c.experts)) for c in own]
    trainer = {"backend": backend, "router_replay": True}
    config, spec = configure(models("qwen3_moe"), trainer=trainer, sampling={"temperature": 0.7})
    learner = make_learner(config, spec, DEVICE)
    as_sampled, rerouted = (
        learner.logprobs(micro_batches([group(PROMPT[:9], c)]))[0] for c in (own, others)
    )
    assert as_sampled == pytest.approx(np.concatenate([c.logprobs for c in own]), abs=2e-4)

    model = random_model("qwen3_moe")
    Routers(model).replay = torch.tensor(list(others[0].experts)).byte().view(13, -1)
    logits = model(torch.tensor([PROMPT[:9] + own[0].tokens[:-1].tolist()])).logits[0, 8:] / 0.7
    expected = logits.log_softmax(1)[range(5), own[0].tokens].detach().numpy()
    assert rerouted[:5] == pytest.approx(expected, abs=2e-4)
    assert np.abs(rerouted - as_sampled).max() > 0.05


@slow
@pytest.mark.parametrize("kind", sorted({*MIXTURES} - {"jamba"}))
def test_every_mixture_replays_from_the_embedded_engine_to_the_learner(tmp_path, kind):
    save_tiny_model(tmp_path, kind, random_mixture(kind))
    config, spec = configure(tmp_path, trainer={"router_replay": True, "backend": "transformers"})
    learner, rig = make_learner(config, spec, DEVICE), Rig(tmp_path, kind, "transformers", True)
    rig.runner.swap(learner.weights(), Version("run", rig.version))
    samples = rig.sample(PROMPT[:9], length=5, temperature=1.0)
    own = [Completion.of(sample, "", (sample.seed, {}), "length") for sample in samples]
    others = [dataclasses.replace(c, experts=own[n - 1].experts) for n, c in enumerate(own)]
    as_sampled, rerouted = (
        learner.logprobs(micro_batches([group(PROMPT[:9], c)]))[0] for c in (own, others)
    )
    assert as_sampled == pytest.approx(np.concatenate([c.logprobs for c in own]), abs=2e-4)
    assert np.abs(rerouted - as_sampled).max() > 0.005


@slow
def test_replay_is_refused_for_a_model_that_runs_in_padded_batches(models):
    with pytest.raises(PacelineError, match="router_replay needs packed batches"):
        make_learner(*configure(models("jamba"), trainer={"router_replay": True}), DEVICE)
