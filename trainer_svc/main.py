"""Starts the trainer service: checks, the run folder, the port, and only then torch."""

import asyncio
import fcntl
import importlib
import logging
import os
from pathlib import Path

from paceline import logs
from paceline.checks.gpus import find_gpus
from paceline.checks.preflight import RunInputs, preflight
from paceline.config import Config
from paceline.errors import PacelineError
from paceline.models.dims import ModelDims
from paceline.models.length import with_default_length
from paceline.models.memory import fit_to_gpu
from paceline.models.validate import longest
from paceline.net import prometheus
from paceline.net.address import checked_host, join_address, reachable_host, split_address
from paceline.net.server import Server
from paceline.processes import stop_signals
from paceline.run_folder import RunFolder
from paceline.storage import write_atomically
from trainer_svc.api.control import ControlService
from trainer_svc.api.generate_proxy import GenerateProxy
from trainer_svc.api.trainer import TrainerService
from trainer_svc.run_state import RunState

log = logging.getLogger(__name__)


async def serve(config: Config, source: Path, *, eval_only: bool) -> None:
    """Runs the config from the file `source`. Raises Stopped after a signal and a checkpoint."""
    host, config = _advertised_host(config), with_default_length(config)
    inputs, folder = preflight(config), RunFolder(config.run.dir)
    config = _fitted(inputs.resolve(config), inputs)
    folder.create()
    _lock(folder)
    logs.log_to_file(folder.log("trainer"))
    run, server = RunState(config), _listen(config, folder)
    server.add("TrainerService", TrainerService(run))
    server.add("GenerateService", GenerateProxy(run.fleet, run.colocation.for_engines))
    if not eval_only:
        server.add("ControlService", ControlService(run))
    async with prometheus.serving(config.trainer.prometheus, run.collector):
        await server.start()
        address = join_address(host, server.port)
        write_atomically(folder.address, address + "\n")
        log.info("Listening on %s", address)
        try:
            # Importing torch takes seconds, in which replicas start up and calls are answered.
            await asyncio.to_thread(importlib.import_module, "trainer_svc.eval_job")
            from trainer_svc import build, eval_job

            assemble = eval_job.assemble if eval_only else build.assemble
            async with assemble(run, inputs, address) as job:
                folder.write_config(config.model_dump(mode="json"), source)
                for number in stop_signals():  # Until now, a signal just ends the process.
                    asyncio.get_running_loop().add_signal_handler(number, run.stop.set)
                await server.set_serving(True)
                await job.run()
        finally:
            run.stop.set()  # The calls that end now are no replica's fault.
            await server.stop()


def _fitted(config: Config, inputs: RunInputs) -> Config:
    gpu_bytes = min((gpu.memory for gpu in find_gpus()), default=0)
    sizes = ModelDims.of(inputs.model), longest(config, inputs.model)
    return fit_to_gpu(config, *sizes, gpu_bytes, int(config.rollout.colocate == "side_by_side"))


def _advertised_host(config: Config) -> str:
    if not config.trainer.advertise:
        return reachable_host(split_address(config.trainer.listen)[0])
    try:
        return checked_host(config.trainer.advertise)
    except ValueError as error:
        raise PacelineError(f"trainer.advertise: {error}") from None


def _lock(folder: RunFolder) -> None:
    """Locks the run folder until this process ends, however it ends."""
    descriptor = os.open(folder.root / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise PacelineError(f"another trainer is running in {folder.root}") from None
    except OSError:
        log.warning("%s cannot be locked: run only one trainer in it", folder.root)


def _listen(config: Config, folder: RunFolder) -> Server:
    """Returns the server. A resumed trainer takes its old port, where its replicas look for it."""
    host, port = split_address(config.trainer.listen)
    if config.run.resume and not port and folder.address.exists():
        try:
            return Server(join_address(host, split_address(folder.address.read_text().strip())[1]))
        except (PacelineError, ValueError) as error:
            log.warning("Replicas of the earlier trainer will not find this one: %s", error)
    return Server(config.trainer.listen)
