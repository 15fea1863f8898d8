"""Replicas on made-up GPUs register, join and die, through the trainer's own service."""

import asyncio
import contextlib
import os
import subprocess
import sys

import pytest

from paceline.errors import RefusedError
from paceline.net.server import Server
from paceline.torch_utils.devices import claim_gpu
from paceline.v1 import trainer_pb2 as pb
from rollout_svc import membership
from trainer_svc.api.trainer import TrainerService
from trainer_svc.fleet.membership import Membership
from trainer_svc.run_state import RunState


class Trainer:
    """Has its two ranks on the GPUs t0 and t1."""

    def __init__(self, config):
        self.run, self.server = RunState(config), Server("127.0.0.1:0")
        run, gpus = self.run, {"t0", "t1"}
        members = Membership(
            config, run.fleet, pb.RegisterResponse(), {}, gpus, run.sender, run.stop
        )
        run.membership.set_result(members)
        self.server.add("TrainerService", TrainerService(run))

    async def shared(self, *gpus):
        answers = [await membership.register(self.server.address, gpu, 60) for gpu in gpus]
        return [gpu for gpu, answer in zip(gpus, answers, strict=True) if answer.gpu_is_shared]

    async def join(self, *gpus):
        hello = pb.Hello(incarnation=self.run.incarnation, name="r", address=self.server.address)
        hello.gpu = gpus[0]
        hello.devices.extend(pb.Device(uuid=gpu) for gpu in gpus)
        await membership.join(self.server.address, hello, 60, asyncio.Event())

    @contextlib.asynccontextmanager
    async def replica(self, *gpus):
        fleet, joined = self.run.fleet, asyncio.create_task(self.join(*gpus))
        await asyncio.wait_for(fleet.wait_until(lambda: fleet.replicas), 60)
        yield
        joined.cancel()
        await asyncio.wait_for(fleet.wait_until(lambda: not fleet.replicas), 60)


@pytest.fixture
async def trainer(project):
    project.folder.create()
    await (trainer := Trainer(project.config())).server.start()
    yield trainer
    await trainer.server.stop()


async def test_a_gpu_is_shared_with_any_rank_of_the_trainer_or_of_a_live_replica(trainer):
    gpus = "t0", "t1", "a", "b", "c", ""
    assert await trainer.shared(*gpus) == ["t0", "t1"]
    assert await trainer.shared("a") == []  # Its first start failed before it joined.
    async with trainer.replica("a", "b"):
        assert await trainer.shared(*gpus) == ["t0", "t1", "a", "b"]
        assert [one.uuid for one in trainer.run.status().replicas[0].devices] == ["a", "b"]
    assert await trainer.shared(*gpus) == ["t0", "t1"]


async def test_a_replica_that_found_no_gpu_gets_a_warning(trainer, caplog):
    async with trainer.replica(""):
        assert "r has found no GPU" in caplog.text


@pytest.mark.parametrize("is_stopping", [False, True])
async def test_a_lost_replica_gets_a_warning_unless_the_run_is_stopping(
    trainer, caplog, is_stopping
):
    async with trainer.replica("a"):
        if is_stopping:
            trainer.run.stop.set()
    assert ("Lost r" in caplog.text) != is_stopping


@pytest.mark.parametrize("gpus", [["a", "x" * 129], ["a", "\x1b[2J"], ["a"] * 1025])
async def test_devices_that_could_not_be_shown_are_refused(trainer, gpus):
    with pytest.raises(RefusedError, match="device"):
        await trainer.join(*gpus)


def test_a_starting_replicas_claim_on_its_gpu_ends_with_its_process():
    claim = "import socket, sys; (s := socket.socket(1)).bind('\\0paceline-gpu-' + sys.argv[1])"
    uuid, pipes = os.urandom(8).hex(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", claim + "; input('!')", uuid], **pipes) as first:
        first.stdout.read(1)
        assert not claim_gpu.__wrapped__(uuid)
        first.kill()
    assert claim_gpu(uuid) and claim_gpu(uuid)
    assert not claim_gpu.__wrapped__(uuid)
