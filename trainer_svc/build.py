"""Builds the loop's parts, cheapest first, and puts the run away when the loop ends."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

import torch

from paceline import storage
from paceline.checks.preflight import RunInputs
from paceline.config import Config
from paceline.errors import PacelineError
from paceline.lag_scheduler import LagScheduler
from paceline.models.hub import model_folder
from paceline.models.saving import save_model
from paceline.models.spec import ModelSpec, digests
from paceline.run_folder import RunFolder, each_row, write_model_step
from paceline.torch_utils.devices import default_device, gpu_uuid
from paceline.v1 import trainer_pb2
from refit.plan import Plan
from refit.sender import Sender
from refit.store import SnapshotStore
from trainer_svc.api.trainer import TrainerService
from trainer_svc.checkpoint.manager import CheckpointManager, CheckpointMetadata
from trainer_svc.checkpoint.resume import check_resumable, run_identity
from trainer_svc.fleet.colocation import ColocationLock
from trainer_svc.fleet.membership import Membership
from trainer_svc.loop import Loop
from trainer_svc.metrics.alerts import Alerts
from trainer_svc.metrics.jsonl import RunRecorder
from trainer_svc.metrics.loggers import MetricLoggers
from trainer_svc.rollouts.buffer import RolloutBuffer
from trainer_svc.rollouts.client import RolloutClient
from trainer_svc.rollouts.ledger import Ledger
from trainer_svc.rollouts.prompts import Prompts
from trainer_svc.workers.learner_group import LearnerGroup, start_workers
from trainer_svc.workers.thread import LearnerThread

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def assemble(
    config: Config, inputs: RunInputs, service: TrainerService, address: str
) -> AsyncIterator[Loop]:
    on_learner, stop = LearnerThread(), asyncio.Event()
    folder, device = RunFolder(config.run.dir), default_device()
    spec = await on_learner(lambda: ModelSpec.load(model_folder(config.model.name), config, device))
    prompts = Prompts(inputs.train, spec, config.data)
    prompts.check()
    held_out = await on_learner(Prompts(inputs.eval, spec, config.data).all) if inputs.eval else []
    checkpoints = CheckpointManager(folder, config.run.keep_checkpoints)
    identity = await on_learner(run_identity, config, inputs, spec)
    resumed: CheckpointMetadata | None = await on_learner(checkpoints.newest)
    check_resumable(config, resumed, identity)

    workers = await on_learner(start_workers, config, spec, device)
    on_learner.watch(workers)
    time_shared = config.rollout.time_shared
    # Engines start while the learner loads, unless they need its room for that.
    members = None if time_shared else open_to_replicas(config, inputs, spec, device, service)
    learner: LearnerGroup = await on_learner(LearnerGroup.start, config, spec, device, workers)
    if resumed:
        await on_learner(checkpoints.restore, resumed.step, learner)
    plan, store = await on_learner(_snapshot_store, config, device, learner)
    if not members:
        await on_learner(learner.offload)
        turns = ColocationLock(
            config, service.fleet, lambda: on_learner.out_of_turn(learner.offload), stop
        )
        on_learner.turn = turns.for_learner
        service.fleet.turn = turns.for_engines
        members = open_to_replicas(config, inputs, spec, device, service)
    sender = Sender(
        service.incarnation,
        plan,
        device,
        config.refit,
        store,
        is_busy=on_learner.is_busy,
        engine_lock=service.fleet.turn,
    )
    members.sender.set_result(sender)

    grpo, sampler = config.grpo, RolloutClient(config, spec, service.fleet, service.incarnation)
    scheduler = LagScheduler(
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
    records = await asyncio.to_thread(RunRecorder, folder, resumed.step if resumed else None)
    sinks = MetricLoggers(config, records.last_step)
    records.listeners += [Alerts(config).watch, sinks.send]
    reminder = asyncio.create_task(members.remind(address))
    try:
        yield Loop(
            config=config,
            learner=learner,
            on_learner=on_learner,
            rollouts=RolloutBuffer(
                scheduler, ledger, prompts, sampler, refills * grpo.prompts_per_step
            ),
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
        workers.close()
        await asyncio.to_thread(sinks.close)


def open_to_replicas(
    config: Config,
    inputs: RunInputs,
    spec: ModelSpec,
    device: torch.device,
    service: TrainerService,
) -> Membership:
    if device.type != "cuda" and config.refit.transport in ("nccl", "ipc"):
        raise PacelineError(f"refit.transport={config.refit.transport} needs a GPU")
    resolved, files = spec.resolve(config), spec.files()
    members = Membership(config, digests(files, resolved), service.fleet)
    welcome = trainer_pb2.RegisterResponse(
        incarnation=service.incarnation,
        config_json=resolved.model_dump_json(),
        files=files,
        reward_sha256=inputs.reward_sha256,
        end_token_ids=sorted(spec.end_ids()),
    )
    service.open(members, welcome, gpu_uuid(device))
    return members


def _snapshot_store(
    config: Config, device: torch.device, learner: LearnerGroup
) -> tuple[Plan, SnapshotStore]:
    plan = Plan.of(learner.weights(), config.refit.bucket_mib << 20)
    home = torch.device("cpu") if config.rollout.time_shared else None
    return plan, learner.store(plan, device, home)


def _check_trained(folder: RunFolder) -> None:
    """Raises if no step of the run, before a resume or after it, updated the weights."""
    if all(row.get("tokens/trained") == 0 for row in each_row(folder.metrics) if row["step"]):
        raise PacelineError(
            "the run trained on nothing, so there is no model: every completion was unscored or "
            f"masked, or had a gradient that was not finite. See {folder.log('trainer')}"
        )


def _export(folder: RunFolder, spec: ModelSpec, learner: LearnerGroup, step: int) -> None:
    with storage.atomic_folder(folder.model) as partial:
        save_model(partial, spec, learner.weights())
        write_model_step(partial, step)
