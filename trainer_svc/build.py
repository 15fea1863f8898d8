"""Builds the loop's parts, cheapest first, and puts the run away when the loop ends."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

import torch

from paceline import storage
from paceline.checks.preflight import Inputs
from paceline.config import Config
from paceline.errors import PacelineError
from paceline.lag_scheduler import Scheduler
from paceline.models.hub import model_folder
from paceline.models.saving import save_model
from paceline.models.spec import ModelSpec, digests
from paceline.run_folder import RunFolder, each_row, write_model_step
from paceline.torch_utils.devices import default_device, gpu_uuid
from paceline.v1 import trainer_pb2
from refit.plan import Plan
from refit.sender import Sender
from trainer_svc.api.trainer import TrainerService
from trainer_svc.checkpoint.manager import Checkpoints, Progress
from trainer_svc.checkpoint.resume import check_resumable, run_identity
from trainer_svc.fleet.colocation import Turns
from trainer_svc.fleet.membership import Members
from trainer_svc.loop import Loop
from trainer_svc.metrics.alerts import Health
from trainer_svc.metrics.jsonl import Records
from trainer_svc.metrics.loggers import Sinks
from trainer_svc.rollouts.buffer import Rollouts
from trainer_svc.rollouts.client import Sampler
from trainer_svc.rollouts.ledger import Ledger
from trainer_svc.rollouts.prompts import Prompts
from trainer_svc.workers.learner_group import Ranks, start_team
from trainer_svc.workers.thread import LearnerThread

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def assemble(
    config: Config, inputs: Inputs, service: TrainerService, address: str
) -> AsyncIterator[Loop]:
    on_learner, stop = LearnerThread(), asyncio.Event()
    folder, device = RunFolder(config.run.dir), default_device()
    spec = await on_learner(lambda: ModelSpec.load(model_folder(config.model.name), config, device))
    prompts = Prompts(inputs.train, spec, config.data)
    prompts.check()
    held_out = await on_learner(Prompts(inputs.eval, spec, config.data).all) if inputs.eval else []
    checkpoints = Checkpoints(folder, config.run.keep_checkpoints)
    identity = await on_learner(run_identity, config, inputs, spec)
    resumed: Progress | None = await on_learner(checkpoints.newest)
    check_resumable(config, resumed, identity)

    team = await on_learner(start_team, config, spec, device)
    on_learner.watch(team)
    takes_turns = config.rollout.takes_turns
    # Engines start while the learner loads, unless they need its room for that.
    members = None if takes_turns else open_to_replicas(config, inputs, spec, device, service)
    learner: Ranks = await on_learner(Ranks.start, config, spec, device, team)
    if resumed:
        await on_learner(checkpoints.restore, resumed.step, learner)
    sender = await on_learner(_sender, config, device, service.incarnation, learner)
    sender.is_busy = on_learner.is_busy
    if not members:
        await on_learner(learner.offload)
        turns = Turns(config, service.fleet, lambda: on_learner.out_of_turn(learner.offload), stop)
        on_learner.turn, sender.turn = turns.for_learner, turns.for_engines
        service.fleet.turn = turns.for_engines
        members = open_to_replicas(config, inputs, spec, device, service)
    members.sender.set_result(sender)

    grpo, sampler = config.grpo, Sampler(config, spec, service.fleet, service.incarnation)
    scheduler = Scheduler(
        batch=grpo.prompts_per_step,
        max_lag=grpo.max_lag,
        lead=grpo.batches_ahead,
        steps=grpo.steps,
        version=resumed.step if resumed else 0,
    )
    ledger = Ledger(
        len(inputs.train), config.run.seed, config.data.shuffle, resumed.ledger if resumed else None
    )
    refills = config.algorithm.max_refills if config.algorithm.dynamic_sampling else 0
    records = await asyncio.to_thread(Records, folder, resumed.step if resumed else None)
    sinks = Sinks(config, records.last_step)
    records.listeners += [Health(config).watch, sinks.send]
    reminder = asyncio.create_task(members.remind(address))
    try:
        yield Loop(
            config=config,
            learner=learner,
            on_learner=on_learner,
            rollouts=Rollouts(scheduler, ledger, prompts, sampler, refills * grpo.prompts_per_step),
            sender=sender,
            fleet=service.fleet,
            sampler=sampler,
            held_out=held_out,
            records=records,
            checkpoints=checkpoints,
            identity=identity,
            stop=stop,
            metrics=resumed.metrics if resumed else {"step": 0},
        )
        _check_trained(folder)
        async with on_learner.turn():  # A replica that is leaving could not be put to sleep.
            exporting = on_learner.out_of_turn(_export, folder, spec, learner, grpo.steps)
            await asyncio.gather(members.dismiss(), exporting)
        log.info("Finished. The model is in %s", folder.model)
    finally:
        reminder.cancel()
        sender.close()
        team.close()
        await asyncio.to_thread(sinks.close)


def open_to_replicas(
    config: Config, inputs: Inputs, spec: ModelSpec, device: torch.device, service: TrainerService
) -> Members:
    if device.type != "cuda" and config.refit.transport in ("nccl", "ipc"):
        raise PacelineError(f"refit.transport={config.refit.transport} needs a GPU")
    resolved, files = spec.resolve(config), spec.files()
    members = Members(config, digests(files, resolved), service.fleet)
    welcome = trainer_pb2.RegisterResponse(
        incarnation=service.incarnation,
        config_json=resolved.model_dump_json(),
        files=files,
        reward_sha256=inputs.reward_sha256,
        end_token_ids=sorted(spec.end_ids()),
    )
    service.open(members, welcome, gpu_uuid(device))
    return members


def _sender(config: Config, device: torch.device, incarnation: str, learner: Ranks) -> Sender:
    plan = Plan.of(learner.weights(), config.refit.bucket_mib << 20)
    home = torch.device("cpu") if config.rollout.takes_turns else None
    return Sender(incarnation, plan, device, config.refit, learner.store(plan, device, home))


def _check_trained(folder: RunFolder) -> None:
    """Raises if no step of the run, before a resume or after it, updated the weights."""
    if all(row.get("tokens/trained") == 0 for row in each_row(folder.metrics) if row["step"]):
        raise PacelineError(
            "the run trained on nothing, so there is no model: every completion was unscored or "
            f"masked, or had a gradient that was not finite. See {folder.log('trainer')}"
        )


def _export(folder: RunFolder, spec: ModelSpec, learner: Ranks, step: int) -> None:
    with storage.atomic_folder(folder.model) as partial:
        save_model(partial, spec, learner.weights())
        write_model_step(partial, step)
