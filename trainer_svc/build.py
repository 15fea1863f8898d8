"""Builds the loop's parts, cheapest first, and exports the model when the loop ends."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator

from paceline.checks.preflight import RunInputs
from paceline.errors import PacelineError
from paceline.lag_scheduler import LagScheduler
from paceline.models.hub import model_folder
from paceline.models.spec import ModelSpec
from paceline.run_folder import RunFolder, read_jsonl
from paceline.torch_utils.devices import default_device
from trainer_svc.checkpoint.best import BestCheckpoint
from trainer_svc.checkpoint.checkpointer import Checkpointer
from trainer_svc.checkpoint.export import save_final_model
from trainer_svc.checkpoint.manager import CheckpointManager
from trainer_svc.checkpoint.resume import (
    check_resumable,
    check_same_adapters,
    run_identity,
    with_stored_adapters,
)
from trainer_svc.controls import RunControls
from trainer_svc.evaluator import Evaluator
from trainer_svc.fleet.colocation import ahead_of_engines
from trainer_svc.loop import Loop
from trainer_svc.metrics.alerts import Alerts
from trainer_svc.metrics.jsonl import RunRecorder, truncate_records
from trainer_svc.metrics.loggers import MetricLoggers
from trainer_svc.metrics.timeline import Timeline
from trainer_svc.rollouts.buffer import RolloutBuffer
from trainer_svc.rollouts.client import RolloutClient
from trainer_svc.rollouts.mix import Mix
from trainer_svc.rollouts.prompts import Prompts, held_out_prompts
from trainer_svc.rollouts.submissions import Submissions
from trainer_svc.run_state import RunState
from trainer_svc.startup import load_learner
from trainer_svc.step_lock import StepLock
from trainer_svc.train_step import TrainStep
from trainer_svc.workers.thread import LearnerThread

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def assemble(run: RunState, inputs: RunInputs, address: str) -> AsyncIterator[Loop]:
    """Yields the loop, ready to run from the newest checkpoint if there is one."""
    config, grpo, thread = run.config, run.config.grpo, LearnerThread()
    folder, device = RunFolder(config.run.dir), default_device()

    # The data and the checkpoint are checked before any weights are loaded.
    spec = await thread.run(lambda: ModelSpec.load(model_folder(config.model), config, device))
    prompts = {
        name: Prompts(inputs.environments[name].train, spec, view.data, name)
        for name, view in config.by_environment().items()
    }
    for own in prompts.values():
        own.check()
    held_out = await thread.run(held_out_prompts, config, inputs, spec)
    checkpoints = CheckpointManager(folder, config.run.keep_checkpoints)
    identity = await thread.run(run_identity, config, inputs, spec)
    resumed = await thread.run(checkpoints.newest)
    check_resumable(config, resumed, identity)
    if resumed:
        path = checkpoints.path(resumed.step)
        run.config = config = await thread.run(with_stored_adapters, config, spec, path)
    required = {name: own.required_columns for name, own in inputs.environments.items()}
    submissions = await thread.run(Submissions, folder.submitted, prompts, required)

    learner, learner_lock = await load_learner(run, inputs, spec, thread)
    if resumed:  # Each rank verifies its share. If that finds damage, an older one is used.
        resumed = await thread.holding(learner_lock)(checkpoints.restore, learner)
    if resumed:
        await thread.run(check_same_adapters, config, spec, checkpoints.path(resumed.step))
    sender = run.sender.result()
    rows, submitted = {name: len(own.rows) for name, own in prompts.items()}, submissions.counts
    ledger = Mix.of(config, rows, submitted, resumed.ledger if resumed else None)
    if any(submitted[name] < own.submitted for name, own in ledger.ledgers.items()):
        raise PacelineError(
            f"cannot resume: {folder.submitted} lacks prompts that the checkpoint names"
        )

    step = resumed.step if resumed else None
    logged_step = await asyncio.to_thread(truncate_records, folder, step)
    loggers, timeline = MetricLoggers(config, logged_step), Timeline()
    listeners = Alerts(config).watch, loggers.send, run.collector.add_row
    latest = resumed.metrics if resumed else {"step": 0}
    recorder = RunRecorder(folder, run.fleet, timeline, listeners, latest, logged_step)

    def newest_version() -> int:
        return sender.report.version if sender.report else 0

    engine_lock = run.colocation.for_engines
    client = RolloutClient(
        config, spec, run.fleet, run.incarnation, timeline, newest_version, engine_lock
    )
    scheduler = LagScheduler(
        grpo.prompts_per_step, grpo.max_lag, grpo.batches_ahead, grpo.steps, version=step or 0
    )
    refill_batches = config.algorithm.max_refills if config.algorithm.dynamic_sampling else 0
    refills = refill_batches * grpo.prompts_per_step
    rollouts = RolloutBuffer(scheduler, ledger, prompts, client, refills, submissions)
    gpu_lock = learner_lock
    if (gpu := run.devices[0].uuid) and not config.rollout.time_shared:
        gpu_lock = functools.partial(ahead_of_engines, gpu, rollouts.has_backlog)
    trainer = TrainStep(config, learner, thread.holding(gpu_lock))
    checkpointer = Checkpointer(config, checkpoints, identity, trainer, rollouts, sender, recorder)
    lock, best = StepLock(), BestCheckpoint(folder, checkpoints) if config.eval.keep_best else None
    evaluator = Evaluator(config, client, held_out, run.stop, run.fleet, checkpointer, lock, best)
    controls = RunControls(recorder, rollouts, submissions, checkpointer, lock, run.stop)
    loop = Loop(rollouts, trainer, sender, evaluator, checkpointer, recorder, lock, run.stop)
    run.controls.set_result(controls)

    membership = run.membership.result()
    reminder = asyncio.create_task(membership.remind_while_empty(address))
    try:
        with controls.running():
            yield loop
        _check_trained(folder)
        async with learner_lock():  # A replica that is leaving could not be put to sleep.
            exporting = thread.run(save_final_model, config, spec, learner.weights)
            await asyncio.gather(membership.dismiss(), exporting)
        log.info("Finished. The model is in %s", folder.model)
    finally:
        reminder.cancel()
        sender.close()
        learner.workers.close()
        await asyncio.to_thread(loggers.close)


def _check_trained(folder: RunFolder) -> None:
    """Raises if no step of the run, before a resume or after it, updated the weights."""
    if all(row.get("tokens/trained") == 0 for row in read_jsonl(folder.metrics) if row["step"]):
        raise PacelineError(
            "the run trained on nothing, so there is no model: every completion was unscored or "
            f"masked, or had a gradient that was not finite. See {folder.log('trainer')}"
        )
