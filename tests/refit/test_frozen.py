"""Under LoRA, the frozen weights reach a receiver once, before any adapter."""

import pytest
import torch

from paceline.config.refit import RefitConfig
from paceline.models.saving import host_copy
from refit.flatten import flatten
from refit.frozen import ReadingStore, ResidentStore
from refit.receiver import FrozenReceiver
from refit.resident import frozen_plan
from refit.store import LocalSnapshotStore
from refit.transports.base import Source
from tests.support.receivers import CPU, Rig, Sink, assert_identical, awkward_weights, until

FROZEN = {f"frozen.{name}": tensor for name, tensor in awkward_weights(7).items()}


def store_of(kind):
    plan = frozen_plan(FROZEN.items(), 1024)
    if kind == "files":
        return ReadingStore(plan, lambda name: FROZEN[name].contiguous())
    flat = torch.zeros(plan.size, dtype=torch.uint8)
    flatten(plan, [(e.name, FROZEN[e.name]) for e in plan.entries], {plan.parts(1)[0]: flat})
    return ResidentStore(plan, flat)


class LoraSink(Sink):
    def __init__(self):
        super().__init__()
        self.frozen = []
        shapes = {name: tuple(tensor.shape) for name, tensor in FROZEN.items()}
        self.service._frozen = FrozenReceiver(shapes, self.swap_frozen, CPU)

    def swap_frozen(self, weights, version):
        assert version is None
        self.frozen.append(host_copy(weights))
        return 0.0


@pytest.fixture
async def start():
    rigs, sinks = [], []

    async def start(kind="files", sink=None, **options):
        rigs.append(rig := Rig(frozen=store_of(kind) if kind else None, **options))
        if not sink:
            sinks.append(sink := await LoraSink().start())
        rig.connect("a", sink.server.address, "gloo")
        return rig, sink

    yield start
    for rig in rigs:
        rig.sender.close()
    for sink in sinks:
        await sink.stop()


@pytest.mark.parametrize("kind", ["files", "resident"])
async def test_they_come_once_for_each_trainer_and_count_towards_no_refit(start, kind):
    rig, sink = await start(kind)
    await rig.refit()
    assert (await rig.refit()).bytes == rig.plan.size
    rig.sender.remove(rig.peers["a"])  # It is evicted, and joins again.
    rig.connect("a", sink.server.address, "gloo")
    await rig.refit()
    (frozen,) = sink.frozen
    assert_identical({name: frozen[name] for name in FROZEN}, FROZEN)
    assert_identical(sink.weights, rig.weights)

    rig.sender.close()
    sink.service.follow(Source("resumed", "127.0.0.1", RefitConfig()))
    resumed, _ = await start(kind, sink, incarnation="resumed")
    await resumed.refit()
    assert len(sink.frozen) == 2
    assert_identical(sink.weights, resumed.weights)


async def test_damaged_ones_are_sent_again_before_any_adapter(start):
    rig, sink = await start()

    def damaging(buckets):
        sink.meddle = lambda buckets: buckets
        assert not sink.versions
        return (bucket + 1 for bucket in buckets)

    sink.meddle = damaging
    await rig.refit()
    assert len(sink.sizes) == 3 and sink.versions == [0]
    assert_identical({name: sink.frozen[0][name] for name in FROZEN}, FROZEN)


async def test_adapters_are_refused_without_them(start):
    rig, sink = await start(kind=None)
    await rig.publish()
    await until(lambda: rig.gave_up)
    assert "lacks the weights that the adapters belong to" in rig.gave_up["a"]
    assert not sink.versions


@pytest.mark.parametrize("shares", [1, 3])
def test_a_store_that_reads_on_demand_gives_the_bytes_of_a_snapshot(shares):
    plan = frozen_plan(FROZEN.items(), 1024, shares)
    reading = ReadingStore(plan, lambda name: FROZEN[name].contiguous())
    snapshot = LocalSnapshotStore(plan, CPU)
    sums = snapshot.fill(0, lambda: [(entry.name, FROZEN[entry.name]) for entry in plan.entries])
    assert reading.fill(0, list) == sums
    for part in plan.parts(1):
        for start in range(0, part.size, 700):
            found, expected = (
                s.read(0, None, part, start, start + 700) for s in (reading, snapshot)
            )
            assert found.tobytes() == expected.tobytes()
