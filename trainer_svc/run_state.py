"""Holds what the gRPC services and the job share. It exists before torch is imported."""

import asyncio
import uuid
from typing import TYPE_CHECKING

from paceline.checks.preflight import loaded_code
from paceline.config import Config
from paceline.plugins import kept_code
from paceline.v1 import trainer_pb2 as pb
from trainer_svc.fleet.colocation import ColocationLock
from trainer_svc.fleet.fleet import Fleet
from trainer_svc.metrics.prometheus import TrainerCollector

if TYPE_CHECKING:
    from refit.sender import Sender
    from trainer_svc.controls import RunControls
    from trainer_svc.fleet.membership import Membership


class RunState:
    """Describes one start of the trainer. Calls await its futures, set as the job loads."""

    def __init__(self, config: Config) -> None:
        self.config = config
        # The user's code is copied to the run folder before any other process can need it.
        self.kept_code_sha256 = kept_code.save(config.run.dir, loaded_code(config))
        self.incarnation = uuid.uuid4().hex
        self.fleet = Fleet()
        self.devices: list[pb.Device] = []
        self.stop = asyncio.Event()
        self.colocation = ColocationLock(self.fleet, config.rollout.replicas, self.stop)
        self.collector = TrainerCollector(self.status)
        self.membership: asyncio.Future[Membership] = asyncio.Future()
        self.sender: asyncio.Future[Sender] = asyncio.Future()
        self.controls: asyncio.Future[RunControls] = asyncio.Future()

    def status(self) -> pb.GetStatusResponse:
        status = pb.GetStatusResponse(
            steps=self.config.grpo.steps,
            state=pb.RUN_STATE_STARTING,
            model=self.config.model.name,
            folder=str(self.config.run.dir),
            devices=self.devices,
        )
        if self.sender.done() and (refit := self.sender.result().report):
            status.version, status.checksum = refit.version, refit.checksum
        if self.controls.done():
            self.controls.result().add_status(status)
        for replica in self.fleet.replicas.values():
            status.replicas.add(
                name=replica.name,
                address=replica.address,
                version=replica.version,
                checksum=replica.checksum,
                groups=replica.load,
                draining=replica.draining,
                capacity=replica.capacity,
                transport=replica.transport,
                devices=replica.devices,
            )
        return status
