"""A checkpoint that is published in FP8 or MXFP4 trains, and refits into either engine."""

import numpy as np
import pytest
import safetensors.torch
import torch

from paceline.models.saving import save_index
from paceline.types import Completion, Version
from tests.support.experts import random_mixture
from tests.support.groups import group, micro_batches
from tests.support.models import DEVICE, configure, rewrite_tensors, save_tiny_model, tensors_in
from tests.support.rig import PROMPT, Rig
from tests.support.saved import FP8, declare, to_fp8, to_mxfp4
from trainer_svc.learners.registry import make_learner

pytestmark = pytest.mark.slow

KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def publish(folder, kind):
    """Writes bfloat16 and quantised tensors in two shards. GLM has a layer that nothing loads."""
    save_tiny_model(folder, kind, random_mixture(kind).bfloat16())
    if kind == "gpt_oss":
        to_mxfp4(folder)
        declare(folder, {"quant_method": "mxfp4", "modules_to_not_convert": KEPT})
    else:
        drafting = {"model.layers.3.mlp.experts.0.up_proj.weight": torch.rand(32, 128)}
        rewrite_tensors(folder, lambda tensors: tensors.update(drafting))
        to_fp8(folder)
        declare(folder, FP8 | {"fmt": "e4m3"})
    tensors = tensors_in(folder)
    (folder / "model.safetensors").unlink()
    file_of = {name: f"model-0000{n % 2}-of-00002.safetensors" for n, name in enumerate(tensors)}
    for file in set(file_of.values()):
        own = {name: tensors[name] for name in tensors if file_of[name] == file}
        safetensors.torch.save_file(own, folder / file, {"format": "pt"})
    save_index(folder, file_of, "model")


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
@pytest.mark.parametrize("kind", ["gpt_oss", "glm4_moe"])
def test_an_engine_follows_the_learner_from_step_to_step(tmp_path, kind, engine):
    publish(tmp_path, kind)
    rig = Rig(tmp_path, kind, engine, bf16=True)
    settings = {
        "trainer": {"backend": "transformers", "lr": 2e-3},
        "sampling": {"temperature": 0.7},
    }
    learner = make_learner(*configure(tmp_path, model={"dtype": "bfloat16"}, **settings), DEVICE)

    def gap():
        samples = rig.sample(PROMPT[:9], length=8)
        completions = [Completion.of(s, "", (s.seed, {}), "length") for s in samples]
        batches = micro_batches([group(PROMPT[:9], completions)])
        sampled = np.concatenate([completion.logprobs for completion in completions])
        return np.median(np.abs(learner.logprobs(batches)[0] - sampled)), batches

    for _ in range(2):
        rig.runner.swap(learner.weights(), Version("run", rig.version))
        refitted, batches = gap()
        learner.accumulate(batches)
        learner.step(24)
        assert refitted < 0.03 < 0.3 < gap()[0]
