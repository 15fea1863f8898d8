"""In the trainer's place for `paceline eval`: hands a model to the fleet, and scores it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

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
from trainer_svc.api.trainer import TrainerService
from trainer_svc.build import open_to_replicas
from trainer_svc.metrics.jsonl import append_rows, rollout_rows
from trainer_svc.rollouts.client import RolloutClient
from trainer_svc.rollouts.evaluation import sample_all, summary
from trainer_svc.rollouts.prompts import Prompts

_CPU = torch.device("cpu")  # The GPUs are all for the replicas.


@dataclass
class EvalJob:
    config: Config
    sampler: RolloutClient
    prompts: list[Prompt]
    stop: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self) -> None:
        groups = await unless_stopped(self.stop, sample_all(self.sampler, self.prompts, 0))
        folder = RunFolder(self.config.run.dir)
        append_rows(folder.rollouts, rollout_rows(0, groups))
        append_rows(folder.metrics, [summary(groups, self.config.eval)])


@contextlib.asynccontextmanager
async def assemble(
    config: Config, inputs: RunInputs, service: TrainerService, address: str
) -> AsyncIterator[EvalJob]:
    assert inputs.eval
    folder = await asyncio.to_thread(model_folder, config.model.name)
    spec = await asyncio.to_thread(ModelSpec.load, folder, config, default_device())
    prompts = Prompts(inputs.eval, spec, config.data).all()
    members = open_to_replicas(config, inputs, spec, _CPU, service)
    weights = list(hf.named_weights(await asyncio.to_thread(hf.load_model, spec, _CPU)))
    plan = Plan.of(weights, config.refit.bucket_mib << 20)
    with contextlib.closing(Sender(service.incarnation, plan, _CPU, config.refit)) as sender:
        await sender.publish(0, lambda: weights)
        weights.clear()
        members.sender.set_result(sender)
        yield EvalJob(
            config, RolloutClient(config, spec, service.fleet, service.incarnation), prompts
        )
        await members.dismiss()
