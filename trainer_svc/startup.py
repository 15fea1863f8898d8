"""Loads the learner on all its ranks, and opens the run to replicas."""

import contextlib
import functools

import torch

from paceline.checks.preflight import RunInputs
from paceline.config import Config
from paceline.errors import PacelineError
from paceline.models.initial_blocks import InitialTensors
from paceline.models.spec import ModelSpec, digests
from paceline.torch_utils.devices import default_device
from paceline.v1 import trainer_pb2
from refit.frozen import ReadingStore, ResidentStore
from refit.plan import Plan
from refit.resident import frozen_plan
from refit.sender import Sender
from refit.store import LocalSnapshotStore
from trainer_svc.fleet.colocation import GpuLock
from trainer_svc.fleet.membership import Membership
from trainer_svc.run_state import RunState
from trainer_svc.workers.learner_group import LearnerGroup, start_workers
from trainer_svc.workers.thread import LearnerThread


def open_to_replicas(
    run: RunState, inputs: RunInputs, spec: ModelSpec, device: torch.device
) -> None:
    """Lets replicas register and join. They get their weights once `run.sender` is ready."""
    config = run.config
    if device.type != "cuda" and config.refit.transport in ("nccl", "ipc"):
        raise PacelineError(f"refit.transport={config.refit.transport} needs a GPU")
    resolved, files = spec.resolve(config), spec.files()
    welcome = trainer_pb2.RegisterResponse(
        incarnation=run.incarnation,
        config_json=resolved.model_dump_json(),
        files=files,
        reward_sha256=inputs.reward_sha256,
        kept_code_sha256=run.kept_code_sha256,
        end_token_ids=sorted(spec.end_ids()),
    )
    expected, gpus = digests(files, resolved), {one.uuid for one in run.devices if one.uuid}
    membership = Membership(config, run.fleet, welcome, expected, gpus, run.sender, run.stop)
    run.membership.set_result(membership)


async def load_learner(
    run: RunState, inputs: RunInputs, spec: ModelSpec, thread: LearnerThread
) -> tuple[LearnerGroup, GpuLock]:
    """Returns the learner and the lock on its GPUs, once replicas can get its weights."""
    config, device = run.config, default_device()
    workers = await thread.run(start_workers, config, spec, device)
    thread.watch(workers)
    run.devices = [trainer_pb2.Device(**one) for one in workers.devices]
    if not config.rollout.time_shared:  # Engines start while the learner loads, if both fit.
        open_to_replicas(run, inputs, spec, device)
    learner = await thread.run(LearnerGroup.start, config, spec, device, workers)
    layout = config.refit.bucket_mib << 20, config.rollout.ranks
    plan = await thread.run(lambda: Plan.of(learner.weights(), *layout))
    home = torch.device("cpu") if config.rollout.time_shared else None
    store = await thread.run(learner.store, plan, device, home)
    frozen = await thread.run(_frozen_store, config, spec, learner) if config.lora.rank else None
    learner_lock: GpuLock = contextlib.nullcontext
    if config.rollout.time_shared:
        await thread.run(learner.offload)
        for_learner = run.colocation.for_learner
        learner_lock = functools.partial(for_learner, lambda: thread.run(learner.offload))
        open_to_replicas(run, inputs, spec, device)
    lock = run.colocation.for_engines
    sender = Sender(
        run.incarnation,
        plan,
        device,
        config.refit,
        store,
        frozen=frozen,
        is_busy=thread.is_busy,
        engine_lock=lock,
    )
    run.sender.set_result(sender)
    return learner, learner_lock


def _frozen_store(config: Config, spec: ModelSpec, learner: LearnerGroup) -> LocalSnapshotStore:
    """Returns where replicas get LoRA's frozen weights: the learner's memory, or else the files."""
    initial, rollout = InitialTensors(spec), config.rollout
    plan = frozen_plan(initial.likes.items(), config.refit.bucket_mib << 20, rollout.ranks)
    if learner.frozen_buffer is None or rollout.time_shared or rollout.ranks > 1:
        return ReadingStore(plan, initial.read)
    return ResidentStore(plan, learner.frozen_buffer)
