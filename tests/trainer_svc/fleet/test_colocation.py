import asyncio

import pytest

from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.v1 import rollout_pb2_grpc
from trainer_svc.fleet import colocation
from trainer_svc.fleet.colocation import ColocationLock
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle


@pytest.mark.parametrize("moment", ["before", "while"])
async def test_the_learner_gets_the_gpus_if_a_replica_is_evicted_as_it_falls_asleep(moment, caplog):
    class Servicer(rollout_pb2_grpc.RolloutServiceServicer):
        async def Sleep(self, request, context):
            await channel.close()
            await asyncio.sleep(60)

    server, fleet = Server("127.0.0.1:0"), Fleet()
    server.add("RolloutService", Servicer())
    await server.start()
    channel = connect(server.address)
    fleet.add(
        ReplicaHandle(
            "leaving",
            server.address,
            rollout_pb2_grpc.RolloutServiceStub(channel),
            None,
            capacity=8,
        )
    )
    if moment == "before":
        await channel.close()
    async with ColocationLock(fleet, 1, asyncio.Event()).for_learner(None):
        assert "leaving did not free its GPUs" in caplog.text
    await server.stop()


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def learn(lock, events):
    async def offload():
        events.append("offload")

    async with lock.for_learner(offload):
        events.append("learn")


async def test_the_learner_waits_for_the_engines_and_is_offloaded_when_they_return():
    lock, events = ColocationLock(Fleet(), 0, asyncio.Event()), []
    async with lock.for_engines():
        learning = asyncio.create_task(learn(lock, events))
        await settle()
        assert not events
    await learning
    await learn(lock, events)
    async with lock.for_engines(), lock.for_engines():
        assert events == ["learn", "learn", "offload"]


async def test_a_stop_ends_the_wait_for_replicas_that_never_start():
    stop, events = asyncio.Event(), []
    learning = asyncio.create_task(learn(ColocationLock(Fleet(), 1, stop), events))
    await settle()
    assert not events
    stop.set()
    await learning
    assert events == ["learn"]


async def test_the_learner_does_not_wait_for_ever_for_a_replica_that_never_starts(
    monkeypatch, caplog
):
    monkeypatch.setattr(colocation, "START_SECONDS", 0)
    monkeypatch.setattr(colocation, "_put_to_sleep", lambda replica: asyncio.sleep(0))
    fleet = Fleet()
    fleet.add(ReplicaHandle("only", "", None, None, capacity=8))
    lock = ColocationLock(fleet, 2, asyncio.Event())
    async with asyncio.timeout(60), lock.for_learner(None):
        assert "Training begins with 1 of 2 replicas" in caplog.text
