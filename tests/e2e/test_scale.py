"""Whole runs in which the trainer, a replica or both have several ranks, or share their GPUs."""

import json
import sys

import pytest

from paceline.net.address import free_port
from tests.support.children import assert_gone, child_with, descendants
from tests.support.history import check_history, check_provenance
from tests.support.models import DEVICE
from tests.support.probe import LIMIT, hold_out, probe
from tests.support.project import wait_until

pytestmark = pytest.mark.slow

MEGATRON = {"trainer.backend": "megatron"}
PAIRS = {
    "megatron-tp2-to-vllm-tp2": (
        "qwen2",
        MEGATRON
        | {"trainer.tensor_parallel": 2, "rollout.engine": "vllm", "rollout.tensor_parallel": 2},
    ),
    "replayed-ep2-to-vllm-on-two-nodes": (
        "qwen3_moe",
        MEGATRON
        | {"trainer.expert_parallel": 2, "trainer.router_replay": True, "rollout.engine": "vllm"}
        | {"rollout.tensor_parallel": 2, "rollout.nodes": 2},
    ),
    "megatron-to-dynamic-by-turns": (
        "qwen3",
        MEGATRON | {"rollout.engine": "megatron", "rollout.colocate": "turns"},
    ),
    "megatron-pp2-to-static": (
        "llama",
        MEGATRON
        | {"trainer.pipeline_parallel": 2, "rollout.engine": "megatron"}
        | {"rollout.batching": "static", "rollout.max_running": 6},
    ),
}


def free_address():
    return f"127.0.0.1:{free_port('127.0.0.1')}"


@pytest.mark.parametrize("pair", PAIRS)
def test_the_probe_passes_and_then_a_whole_run(project, models, pair):
    kind, settings = PAIRS[pair]
    hold_out(project, 12)
    project.set(settings | {"model.name": str(models(kind)), "grpo.max_lag": 0})
    nodes = []

    def start_replica():
        flags = ["--rendezvous", free_address()] if "rollout.nodes" in settings else []
        nodes.append(project.replica(*flags))
        if flags:
            nodes.append(project.start("node", *flags, "--node-rank", 1))
        return nodes

    before, skipped, after = project.call(probe, project, False, beside=start_replica)
    print(f"token_mult_prob_error {before:.6f}, skipped {skipped:.3f}, refitted {after:.6f}")
    assert before < LIMIT and after < LIMIT and skipped > 1.2

    project.trainer("run.resume=true").finish()  # The replica keeps its engine for this trainer.
    check_history(project)
    assert all(row["mismatch/token_mult_prob_error"] < LIMIT for row in project.metrics()[1:])
    for node in nodes:
        assert ("NCCL_NVLS_ENABLE=0" in node.finish()) == (len(nodes) == 2)


def test_a_run_that_lost_a_rank_says_so_and_resumes_under_another_layout(project):
    project.set({"grpo.steps": 12, "run.checkpoint_every": 1, "run.keep_checkpoints": 12})
    project.set({"reward": "reward.py:slow", "run.resume": True})
    with project.held_at(8):
        run = project.train("trainer.backend=megatron", "trainer.tensor_parallel=2")
        wait_until(lambda: run.poll() is not None or project.step >= 3, "step 3")
        children = descendants(run)
        child_with(run, "rank").kill()
    assert "rank 1 is gone" in run.finish(1)
    assert_gone(children)

    # FSDP under torchrun, and turns at a lag above 0.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port('127.0.0.1')}"]
    trainer = project.trainer("rollout.colocate=turns", prefix=torchrun)
    replica = project.replica()
    assert "Resuming from step" in trainer.finish()
    replica.finish()
    check_history(project)
    if DEVICE.type == "cpu":
        check_provenance(project)


def test_generate_gives_the_same_text_on_two_ranks(project, models):
    def generate(*flags):
        command = ["generate", "--model", models(), "--prompt", "1+2", "--temperature", 0]
        output = project.root / f"{len(flags)}.jsonl"
        project.start(*command, "--max-tokens", 4, "--output", output, *flags).finish()
        return json.loads(output.read_text())

    alone, split = generate(), generate("--engine", "megatron", "--tensor-parallel", 2)
    assert split["logprobs"] == pytest.approx(alone["logprobs"], abs=10 * (LIMIT - 1))
    assert split["completion"] == alone["completion"]
