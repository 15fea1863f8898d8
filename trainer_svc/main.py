"""Starts the trainer service: checks, the run folder, the port, and only then torch."""

import asyncio
import fcntl
import importlib
import logging
import os
from pathlib import Path

from paceline import logs
from paceline.checks.preflight import preflight
from paceline.config import Config
from paceline.errors import PacelineError
from paceline.models.length import with_default_length
from paceline.net import prometheus
from paceline.net.address import checked_host, join_address, reachable_host, split_address
from paceline.net.server import Server
from paceline.processes import stop_signals
from paceline.run_folder import RunFolder
from paceline.storage import write_atomically
from trainer_svc.api.generate_proxy import GenerateProxy
from trainer_svc.api.trainer import TrainerService
from trainer_svc.metrics.prometheus import TrainerCollector

log = logging.getLogger(__name__)

_TRAINING = "trainer_svc.build"


async def serve(config: Config, source: Path, job: str = _TRAINING) -> None:
    """Returns when the run is finished. Raises Stopped after a signal, once it has checkpointed.

    `source` is the config's file. `job` is the module whose `assemble` builds what is run.
    """
    host, config = _advertised_host(config), with_default_length(config)
    inputs, folder = preflight(config), RunFolder(config.run.dir)
    folder.create()
    _lock(folder)
    logs.log_to_file(folder.log("trainer"))
    service, server = TrainerService(config), _listen(config, folder)
    server.add("TrainerService", service)
    server.add("GenerateService", GenerateProxy(service.fleet))
    if job == _TRAINING:
        server.add("ControlService", service.control)
    meters = TrainerCollector(service.status)
    async with prometheus.serving(config.trainer.prometheus, meters):
        await server.start()
        address = join_address(host, server.port)
        write_atomically(folder.address, address + "\n")
        log.info("Listening on %s", address)
        try:
            # Replicas start up meanwhile. Until the loop runs, a signal just ends the process.
            assembly = await asyncio.to_thread(importlib.import_module, job)
            async with assembly.assemble(config, inputs, service, address) as loop:
                folder.write_config(config.model_dump(mode="json"), source)
                for number in stop_signals():
                    asyncio.get_running_loop().add_signal_handler(number, loop.stop.set)
                await server.set_serving(True)
                if job == _TRAINING:
                    loop.records.listeners.append(meters.add_row)
                    await service.control.run(loop, inputs.required_columns)
                else:
                    await loop.run()
        finally:
            await server.stop()


def _advertised_host(config: Config) -> str:
    if not config.trainer.advertise:
        return reachable_host(split_address(config.trainer.listen)[0])
    try:
        return checked_host(config.trainer.advertise)
    except ValueError as error:
        raise PacelineError(f"trainer.advertise: {error}") from None


def _lock(folder: RunFolder) -> None:
    """Held until this process ends, however it ends."""
    descriptor = os.open(folder.root / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise PacelineError(f"another trainer is running in {folder.root}") from None
    except OSError:
        log.warning("%s cannot be locked: run only one trainer in it", folder.root)


def _listen(config: Config, folder: RunFolder) -> Server:
    """A resumed trainer takes its old port, where its replicas are looking for it."""
    host, port = split_address(config.trainer.listen)
    if config.run.resume and not port and folder.address.exists():
        try:
            return Server(join_address(host, split_address(folder.address.read_text().strip())[1]))
        except (PacelineError, ValueError) as error:
            log.warning("Replicas of the earlier trainer will not find this one: %s", error)
    return Server(config.trainer.listen)
