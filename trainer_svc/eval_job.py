"""Stands in for the loop in `paceline eval`: sends a model to the fleet, and scores it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import torch

from paceline.checks.preflight import RunInputs
from paceline.config import Config
from paceline.models import hf
from paceline.models.hub import model_folder
from paceline.models.spec import ModelSpec
from paceline.net.rpc import unless_stopped
from paceline.run_folder import RunFolder
from paceline.torch_utils.devices import default_device
from paceline.types import Prompt
from refit.plan import Plan
from refit.sender import Sender
from trainer_svc.metrics.jsonl import append_rows, rollout_rows
from trainer_svc.metrics.timeline import Timeline
from trainer_svc.rollouts.client import RolloutClient
from trainer_svc.rollouts.evaluation import sample_all, summary
from trainer_svc.rollouts.prompts import held_out_prompts
from trainer_svc.run_state import RunState
from trainer_svc.startup import open_to_replicas

_CPU = torch.device("cpu")  # The GPUs are all for the replicas.


@dataclass
class EvalJob:
    """Samples the held-out prompts once, and records the rollouts and their scores."""

    config: Config
    client: RolloutClient
    prompts: list[Prompt]
    stop: asyncio.Event

    async def run(self) -> None:
        groups = await unless_stopped(self.stop, sample_all(self.client, self.prompts, 0))
        folder = RunFolder(self.config.run.dir)
        append_rows(folder.rollouts, rollout_rows(0, groups))
        append_rows(folder.metrics, [summary(groups, self.config)])


@contextlib.asynccontextmanager
async def assemble(run: RunState, inputs: RunInputs, address: str) -> AsyncIterator[EvalJob]:
    config = run.config
    folder = await asyncio.to_thread(model_folder, config.model)
    spec = await asyncio.to_thread(ModelSpec.load, folder, config, default_device())
    prompts = held_out_prompts(config, inputs, spec)
    open_to_replicas(run, inputs, spec, _CPU)
    weights = list(hf.named_weights(await asyncio.to_thread(hf.load_model, spec, _CPU)))
    plan = Plan.of(weights, config.refit.bucket_mib << 20, config.rollout.ranks)
    with contextlib.closing(Sender(run.incarnation, plan, _CPU, config.refit)) as sender:
        await sender.publish(0, lambda: weights)
        weights.clear()
        run.sender.set_result(sender)
        client = RolloutClient(config, spec, run.fleet, run.incarnation, Timeline(), lambda: 0)
        yield EvalJob(config, client, prompts, run.stop)
        await run.membership.result().dismiss()
