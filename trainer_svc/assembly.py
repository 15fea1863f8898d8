"""Builds the loop's parts, cheapest first, and puts the run away when the loop ends."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import json
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import torch

from paceline.address import is_loopback, split_address
from paceline.config import Config
from paceline.devices import default_device, gpu_uuid
from paceline.errors import PacelineError
from paceline.models.files import save_model
from paceline.models.hf import weight_shapes
from paceline.models.hub import model_folder
from paceline.models.spec import ModelSpec, digests
from paceline.preflight import Inputs
from paceline.run_folder import RunFolder
from paceline.v1 import trainer_pb2
from refit.plan import Plan
from refit.sender import Sender
from refit.transports.collective import prepare_nccl
from trainer_svc import storage
from trainer_svc.checkpoints import Checkpoints, Progress
from trainer_svc.health import Health
from trainer_svc.learners import Learner, make_learner
from trainer_svc.ledger import Ledger
from trainer_svc.loop import Loop
from trainer_svc.members import Members
from trainer_svc.prompts import Prompts
from trainer_svc.records import Records
from trainer_svc.rollouts import Rollouts
from trainer_svc.sampler import Sampler
from trainer_svc.scheduler import Scheduler
from trainer_svc.service import TrainerService
from trainer_svc.sinks import Sinks

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def assemble(
    config: Config, inputs: Inputs, service: TrainerService, address: str
) -> AsyncIterator[Loop]:
    thread = concurrent.futures.ThreadPoolExecutor(1, "learner")
    working: set[asyncio.Future[Any]] = set()

    def on_learner(function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        working.add(work := asyncio.wrap_future(thread.submit(function, *arguments)))
        work.add_done_callback(working.discard)
        return work

    folder, device = RunFolder(config.run.dir), default_device()
    spec = await on_learner(lambda: ModelSpec.load(model_folder(config.model.name), config, device))
    prompts = Prompts(inputs.train, spec, config.data)
    prompts.check()
    held_out = Prompts(inputs.eval, spec, config.data).all() if inputs.eval else []
    checkpoints = Checkpoints(folder, config.run.keep_checkpoints)
    identity = await on_learner(_identity, config, inputs, spec)
    resumed: Progress | None = await on_learner(checkpoints.newest)
    _check_resumable(config, folder, resumed, identity)

    members = open_to_replicas(config, inputs, spec, device, service)
    learner = await on_learner(_learner, config, spec, device, checkpoints, resumed)
    plan = await on_learner(lambda: Plan.of(learner.weights(), config.refit.bucket_mib << 20))
    sender = Sender(service.incarnation, plan, device, config.refit)
    sender.is_busy = lambda: bool(working)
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
            stop=asyncio.Event(),
            metrics=resumed.metrics if resumed else {"step": 0},
        )
        await asyncio.gather(members.dismiss(), on_learner(_export, folder, spec, learner))
        log.info("Finished. The model is in %s", folder.model)
    finally:
        reminder.cancel()
        sender.close()
        await asyncio.to_thread(sinks.close)


def _identity(config: Config, inputs: Inputs, spec: ModelSpec) -> dict[str, Any]:
    """The ledger names prompts by their place in a seeded order, so neither may change."""
    shapes = hashlib.sha256(json.dumps(weight_shapes(spec), sort_keys=True).encode())
    return {
        "model.name": shapes.hexdigest(),
        "lora": config.lora.model_dump(mode="json"),
        "data.train": inputs.train.digest,
        "data.shuffle": config.data.shuffle,
        "run.seed": config.run.seed,
    }


def _check_resumable(
    config: Config, folder: RunFolder, resumed: Progress | None, identity: dict[str, Any]
) -> None:
    if not resumed:
        if folder.model.exists():
            raise PacelineError(f"{folder.root} holds a finished run, and no checkpoint to resume")
        return
    for key, value in resumed.identity.items():
        if identity[key] != value:
            raise PacelineError(f"cannot resume {folder.root}: {key} is not what it was")
    if resumed.step > config.grpo.steps:
        raise PacelineError(f"cannot resume at step {resumed.step}: grpo.steps is below that")
    log.info("Resuming from step %d", resumed.step)


def open_to_replicas(
    config: Config, inputs: Inputs, spec: ModelSpec, device: torch.device, service: TrainerService
) -> Members:
    if device.type == "cuda":
        on_loopback = is_loopback(split_address(config.trainer.listen)[0])
        log.info("Set for NCCL: %s", prepare_nccl(gpu_is_shared=False, on_loopback=on_loopback))
    elif config.refit.transport in ("nccl", "ipc"):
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


def _learner(
    config: Config,
    spec: ModelSpec,
    device: torch.device,
    checkpoints: Checkpoints,
    resumed: Progress | None,
) -> Learner:
    torch.manual_seed(config.run.seed)
    learner = make_learner(config, spec, device)
    if resumed:
        checkpoints.restore(resumed.step, learner)
    return learner


def _export(folder: RunFolder, spec: ModelSpec, learner: Learner) -> None:
    with storage.atomic_folder(folder.model) as partial:
        save_model(partial, spec, learner.weights())
