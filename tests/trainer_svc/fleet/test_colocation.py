import asyncio

import pytest

from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.v1 import rollout_pb2_grpc
from tests.support.groups import settings
from trainer_svc.fleet.colocation import ColocationLock
from trainer_svc.fleet.router import Fleet, ReplicaHandle


@pytest.mark.parametrize("moment", ["before", "while"])
async def test_the_learner_gets_its_turn_if_a_replica_is_evicted_as_it_falls_asleep(moment, caplog):
    class Servicer(rollout_pb2_grpc.RolloutServiceServicer):
        async def Sleep(self, request, context):
            await channel.close()
            await asyncio.sleep(60)

    server, fleet = Server("127.0.0.1:0"), Fleet()
    server.add("RolloutService", Servicer())
    await server.start()
    channel = connect(server.address)
    fleet.add(
        ReplicaHandle("leaving", server.address, rollout_pb2_grpc.RolloutServiceStub(channel), 8)
    )
    if moment == "before":
        await channel.close()
    async with ColocationLock(settings(), fleet, None, asyncio.Event()).for_learner():
        assert "leaving did not free its GPUs" in caplog.text
    await server.stop()
