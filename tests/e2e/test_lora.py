"""Whole LoRA runs, in which each refit is the adapters alone."""

import json
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support.experts import random_mixture
from tests.support.history import check_history
from tests.support.lora import layout_for, with_peft
from tests.support.models import DEVICE, plain_logprobs, random_model, save_tiny_model
from tests.support.probe import LIMIT
from tests.support.project import wait_until
from trainer_svc.checkpoint.manager import _crc_of
from trainer_svc.learners.state_files import StateFiles

IS_GPU = DEVICE.type == "cuda"
LORA = {"lora.rank": 4, "trainer.lr": 2e-2, "run.checkpoint_every": 1, "run.keep_checkpoints": 999}


@torch.no_grad()
def check_samples(project):
    """Has peft recompute each completion's first version, from that version's checkpoint."""
    layout, plain = layout_for(Path(project.config().model.name), rank=4), random_model("qwen3")
    adapted, gaps, moved = {0: plain}, [], []
    for row in project.rollouts():
        if (version := row["versions"][0]) not in adapted:
            read = StateFiles(project.folder.checkpoints / f"step_{version}").read
            adapted[version] = with_peft(
                plain, layout, {n: read(f"weights/{n}") for n in layout.shapes}
            )
        count = row["versions"].count(version)
        sampled, sequence = torch.tensor(row["logprobs"][:count]), row["tokens"][:count]
        for model, found in (adapted[version], gaps), (plain, moved):
            found.append(plain_logprobs(model, row["prompt_tokens"], sequence, 0.7) - sampled)
    gap = torch.cat(gaps).abs()
    assert gap.mean() < 0.06 if IS_GPU else gap.max() < 1e-3
    assert torch.cat(moved).abs().mean() > 0.1
    size = sum(map(math.prod, layout.shapes.values())) * (2 if IS_GPU else 4)
    assert 0 < max(row["refit/bytes"] for row in project.metrics()) < size + 4096


def test_a_run_sends_only_adapters_and_on_a_gpu_shares_the_rest(project):
    project.set(LORA | {"grpo.max_lag": 0})
    project.train().finish()
    check_history(project)
    check_samples(project)
    logs = "".join(path.read_text() for path in project.folder.log("trainer").parent.iterdir())
    assert logs.count("Receiving the frozen weights") == 1
    assert ("the trainer's own copy of the frozen weights" in logs) == IS_GPU


@pytest.mark.slow
def test_a_joiner_and_a_replica_that_outlives_its_trainer_get_the_frozen_weights(project):
    project.set(LORA | {"grpo.steps": 900, "reward": "reward.py:slow", "run.resume": True})
    trainer, first = project.trainer(), project.replica("--name", "first")
    project.wait_for_steps(2)
    joiner = project.replica("--name", "joiner")
    wait_until(lambda: "joiner" in project.serving(), "the joiner")
    address = project.address
    wait_until(project.folder.steps_saved, "a checkpoint")
    trainer.kill()
    trainer.wait()
    project.set({"grpo.steps": project.step + 4, "trainer.listen": address})
    project.trainer().finish()
    assert first.finish().count("Receiving the frozen weights") == 2
    joiner.kill()  # The run may have ended before it joined again.
    check_samples(project)


@pytest.mark.slow
def test_split_megatron_learners_and_engines_take_turns_with_adapters(project):
    project.set(LORA | {"trainer.backend": "megatron", "trainer.pipeline_parallel": 2})
    project.set({"rollout.engine": "megatron", "rollout.tensor_parallel": 2})
    project.train("rollout.colocate=turns", "grpo.max_lag=0").finish()
    check_samples(project)
    assert (project.folder.model / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layer"), [("deepseek_v3", "kv_b_proj"), ("gemma4_text", "router.proj")]
)
def test_a_run_resumes_with_an_adapter_that_is_no_longer_a_default(project, kind, layer):
    folder = save_tiny_model(project.root / kind, kind, random_mixture(kind))
    project.set({"model.name": str(folder), "lora.rank": 4, "trainer.lr": 1e-2, "grpo.steps": 2})
    project.set({"grpo.max_lag": 0})  # So that any mismatch is the engine's.
    project.train(f"lora.targets=[all-linear,{layer}]").finish()
    [path] = (project.folder.checkpoints / "step_2").glob("*.json")
    stored = json.loads(path.read_text())
    stored["identity"]["lora"]["targets"] = stored["config"]["lora"]["targets"] = []
    body = {key: value for key, value in stored.items() if key not in ("format_version", "crc32")}
    path.write_text(json.dumps(stored | {"crc32": _crc_of(body)}))
    project.train("grpo.steps=4", "run.resume=true").finish()
    check_history(project, 4)
    assert all(row["mismatch/token_mult_prob_error"] < LIMIT for row in project.metrics())
    saved = project.folder.model / "adapter/adapter_model.safetensors"
    adapters = safetensors.torch.load_file(saved)
    assert any(f".{layer}.lora_B" in name and one.any() for name, one in adapters.items())
