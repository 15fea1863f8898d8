"""The refit probe: perturb the weights, refit, sample new prompts, compare the two sides.

An ordinary step moves the weights so little that a skipped refit would pass unnoticed.
"""

import asyncio
import contextlib

import torch

from paceline.checks.preflight import preflight
from paceline.net.server import Server
from tests.support.groups import packed
from tests.support.models import DEVICE
from tests.support.project import write_rows
from tests.support.steps import restore, saved
from trainer_svc.api.trainer import TrainerService
from trainer_svc.batch import Batch
from trainer_svc.build import assemble
from trainer_svc.run_state import RunState

LIMIT = 1.001 if DEVICE.type == "cpu" else 1.05  # fp32, and bf16.


def hold_out(project, count):
    write_rows(project.root / "eval.jsonl", [{"prompt": f"{n}-{7 * n}?"} for n in range(count)])
    project.set({"data.eval": "eval.jsonl"})


class _Leave(Exception):
    pass


@contextlib.asynccontextmanager
async def trainer_in_this_process(project, starts_replica=True):
    """Yields the real loop without running it. Replicas are real processes."""
    config = project.config()
    project.folder.create()
    run, server = RunState(config), Server("127.0.0.1:0")
    server.add("TrainerService", TrainerService(run))
    await server.start()
    project.folder.address.write_text(server.address)
    try:
        with contextlib.suppress(_Leave):
            replica = starts_replica and project.replica()
            async with assemble(run, preflight(config), server.address) as loop:
                await loop.publish(0)
                while not run.fleet.serving:
                    assert not replica or replica.poll() is None, replica.output
                    await asyncio.sleep(0.1)
                yield loop
                raise _Leave  # Nothing to export.
    finally:
        await server.stop()


def perturb(learner):
    state, generator = saved(learner), torch.Generator().manual_seed(0)
    for name, tensor in sorted(state.items()):
        if name.startswith("weights/"):
            noise = torch.randn(tensor.shape, generator=generator)
            tensor += 0.3 * noise * tensor.std().clamp(min=0.2 if "lora_" in name else 0.02)
    restore(learner, state)


@torch.no_grad()
def perturb_in_place(learner):
    """A Megatron learner of one rank, whose state is too large for a trip through files."""
    torch.manual_seed(0)
    for tensor in learner._own.learner._model.parameters():
        tensor += 0.3 * torch.randn_like(tensor) * tensor.std().clamp(min=0.02)


async def mismatch(loop, prompts, version):
    """token_mult_prob_error between the fleet, at `version` or later, and the learner."""
    groups = await asyncio.gather(
        *(loop.evaluator.client.sample(prompt, version) for prompt in prompts)
    )
    micro_batches = packed(loop.trainer.config, groups)
    for micro_batch, found in zip(
        micro_batches,
        await loop.trainer.on_learner(loop.trainer.learner.logprobs, micro_batches),
        strict=True,
    ):
        micro_batch.start_logprobs = found
    batch = Batch(version + 1, groups, minibatches=[micro_batches])
    return batch.metrics()["mismatch/token_mult_prob_error"]


async def probe(project, starts_replica=True, perturb=perturb):
    """The error before a perturbation, after it with the refit skipped, and after the refit."""
    async with trainer_in_this_process(project, starts_replica) as loop:
        prompts = loop.evaluator.prompts
        before = await mismatch(loop, prompts[0::3], 0)
        await loop.trainer.on_learner(perturb, loop.trainer.learner)
        skipped = await mismatch(loop, prompts[1::3], 0)
        await loop.publish(1)
        return before, skipped, await mismatch(loop, prompts[2::3], 1)
