"""Context parallelism on four real ranks, against one rank."""

import numpy as np
import pytest
import torch

from paceline.errors import PacelineError
from tests.support.experts import random_mixture
from tests.support.groups import completion, group, micro_batches, uneven_groups
from tests.support.megatron import on_ranks, splittable_model
from tests.support.models import DEVICE, configure, random_model, save_tiny_model
from tests.support.steps import distance, slot
from tests.support.vision import save_vl_model
from tests.trainer_svc.learners.test_megatron_families import groups_with_experts
from trainer_svc.batching.packing import MicroBatch
from trainer_svc.learners.registry import choose_learner, make_learner

RANKS = 4
CASES = {
    "transformers": {
        "qwen2": {"context_parallel": 4},  # It has two KV heads.
        "gpt_oss": {"context_parallel": 2, "router_replay": True, "recompute": True},
        "nemotron_h": {"context_parallel": 4},
        "qwen3_5": {"context_parallel": 2},
        "gemma4_text": {"context_parallel": 2},
        "llama": {"context_parallel": 2},
    },
    "megatron": {
        "qwen3": {"context_parallel": 2, "recompute": True},
        "gpt_oss": {"context_parallel": 2, "router_replay": True},
        "nemotron_h": {"context_parallel": 2},
    },
}
LAYOUTS = {"transformers": {}, "megatron": {"tensor_parallel": 2}}
WITH_LORA = "llama"


def tiny_model(kind):
    if kind == "nemotron_h":  # Four ranks do not divide these heads.
        return random_mixture(kind, mamba_num_heads=6, n_groups=2)
    return splittable_model(kind) if kind == "gpt_oss" else random_model(kind)


def build(folder, **trainer):
    """This loss depends on whole sequences, on the entropy and on a reference model."""
    config, spec = configure(
        folder,
        trainer={"betas": (0, 0.9), "max_grad_norm": 1e9} | trainer,
        algorithm={"ratio": "sequence", "entropy": 0.1, "kl": 0.1},
        lora={"rank": 2 if folder.name == WITH_LORA else None},
    )
    torch.manual_seed(0)
    return make_learner(config, spec, DEVICE)


def batches(kind):
    """They share prefixes and have advantages by token. In the last, most ranks have no target."""
    replies = [[5, 6, 7, 2], [5, 6, 8, 2], [5, 6]]
    groups = [group([1, 20, 21], [completion(ids, n) for n, ids in enumerate(replies)])]
    if kind == "gpt_oss":
        found = micro_batches(groups_with_experts(tiny_model(kind)), 27)
    else:
        found = micro_batches(groups + uneven_groups(), 30)
    first = found[0]
    first.advantages = [np.linspace(-1, 1, len(c.tokens), dtype="f") for c in first.completions]
    return [*found, MicroBatch.blank()]


def learn(learner, own):
    logprobs = [output.logprobs for output in learner.accumulate(own)]
    return logprobs, learner.step(50), slot(learner, "exp_avg")


@torch.compiler.set_stance("force_eager")  # Each compilation chooses anew what to keep.
def bytes_a_token(learner):
    """What autograd keeps for each further token of a sequence."""

    def kept(length):
        storages = {}

        def note(tensor):
            storage = tensor.untyped_storage()
            storages[storage._cdata] = storage, storage.nbytes()
            return tensor.detach()

        one = group([1], [completion(np.arange(length) % 64, reward) for reward in (0, 1)])
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learner.accumulate(micro_batches([one], 1)[:1])
        return sum(size for _, size in storages.values())

    return (kept(784) - kept(528)) / 256


def exercise(backend, folders, long):
    layout, found = {"backend": backend, "ranks": RANKS} | LAYOUTS[backend], {}
    shards = RANKS // layout.get("tensor_parallel", 1)
    for kind, settings in CASES[backend].items():
        learner = build(folders[kind], **layout, **settings)
        own = slice(learner.dp_rank, None, shards // settings["context_parallel"])
        found[kind] = own, *learn(learner, batches(kind)[own])
    sizes = [size for size in (1, 2, 4) if size <= shards]
    return found, {n: bytes_a_token(build(long, **layout, context_parallel=n)) for n in sizes}


@pytest.mark.slow
@pytest.mark.parametrize("backend", CASES)
def test_gradients_are_one_ranks_and_activations_fall_in_step(project, tmp_path, backend):
    folders = {k: save_tiny_model(tmp_path / k, k, tiny_model(k)) for k in CASES[backend]}
    long = random_model("qwen2", num_key_value_heads=4, max_position_embeddings=1024)
    long = save_tiny_model(tmp_path / "long", "qwen2", long)
    ranks = on_ranks(project, RANKS, exercise, backend, folders, long)

    for kind, settings in CASES[backend].items():
        print(kind)
        replay = settings.get("router_replay", False)
        alone = build(folders[kind], backend="transformers", router_replay=replay)
        logprobs, norm, gradients = learn(alone, batches(kind))
        for own, *found in (cases[kind] for cases, _ in ranks):
            torch.testing.assert_close(found[0], logprobs[own], rtol=0, atol=1e-4)
            assert found[1] == pytest.approx(norm, rel=1e-4)
            assert distance(found[2], gradients) < 1e-4

    for _, kept in ranks:
        print("Bytes kept for a token, by context_parallel:", kept)
        assert all(0.95 < size * one / kept[1] < 1.05 for size, one in kept.items()), kept


def test_too_few_heads_a_model_that_cannot_be_packed_and_images_are_refused(models, tmp_path):
    with pytest.raises(PacelineError, match=r"context_parallel \(4\) does not divide .* 2 atten"):
        too_many = {"tensor_parallel": 2, "context_parallel": 4}
        choose_learner(*configure(models(), trainer=too_many), DEVICE)
    trainer = {"context_parallel": 2}
    with pytest.raises(PacelineError, match=r"context_parallel needs packed batches.* bloom"):
        choose_learner(*configure(models("bloom"), trainer=trainer), DEVICE)
    folder = save_vl_model(tmp_path, "qwen3_vl")
    with pytest.raises(PacelineError, match="context_parallel does not support images"):
        choose_learner(*configure(folder, trainer=trainer, model={"images": True}), DEVICE)
