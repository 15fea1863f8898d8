"""The sender and its receivers when things go wrong. Deadlines are long: no test may need one."""

import asyncio
import re
import time
from types import SimpleNamespace

import pytest
import torch

from paceline.config.refit import RefitConfig
from paceline.errors import PacelineError
from refit import communicator, routing
from refit import sender as sender_module
from refit.transports import stream
from refit.transports.base import Source
from tests.support.receivers import (
    Gate,
    Rig,
    Sink,
    assert_identical,
    at_bucket,
    awkward_weights,
    nudged,
    until,
)

pytestmark = pytest.mark.timeout(50)


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(sender_module, "PATIENCE", 600)
    rig = Rig()
    yield rig
    await rig.close()


@pytest.fixture
def pass_deadline(monkeypatch, caplog):
    """Runs the collectives' clock ahead, until that many broadcasts have been aborted."""
    clock = SimpleNamespace(ahead=0, sleep=time.sleep)
    clock.monotonic = lambda: time.monotonic() + clock.ahead
    monkeypatch.setattr(communicator, "time", clock)

    async def pass_deadline(aborted):
        while caplog.text.count("A broadcast was aborted") < aborted:
            clock.ahead += 1000
            await asyncio.sleep(0.005)

    return pass_deadline


def set_patience(rig, seconds):
    """Changes how long a broadcast waits for a member that is expected."""
    vars(rig.sender._transports["gloo"]._context)["patience"] = seconds


async def group_of(rig, *names, **options):
    sinks = [await rig.add(name, **options) for name in names]
    await rig.refit()
    await rig.refit()
    return sinks


def explode(bucket):
    raise MemoryError("no room for bucket 2")


async def test_transports_mix_and_a_joiner_streams_once_then_enters_the_group(rig):
    member, far = await rig.add("member"), await rig.add("far", "grpc")
    await rig.refit()
    await rig.refit()
    joiner = await rig.add("joiner")
    await rig.reach()
    await rig.refit()
    assert member.routes == ["stream", "collective", "collective"]
    assert far.routes == ["stream"] * 3
    assert (joiner.routes, joiner.versions) == (["stream", "collective"], [1, 2])
    for sink in member, far, joiner:
        assert_identical(sink.weights, rig.weights)


async def test_a_held_member_keeps_its_version_holds_nobody_up_and_then_catches_up(rig):
    _, held = await group_of(rig, "free", "held")
    with rig.sender.holding(["held"]):
        for _ in range(2):
            await (await rig.publish()).settled.wait()
        assert (rig.peers["free"].version, held.versions) == (3, [0, 1])
    await rig.reach()
    assert held.versions == [0, 1, 3]


async def test_a_group_is_kept_while_its_members_stay(rig, caplog):
    caplog.set_level("INFO")
    await group_of(rig, "a", "b")
    await rig.refit()
    assert caplog.text.count("Forming the group") == 1


async def test_a_receiver_killed_between_refits_costs_the_survivor_nothing(rig, project):
    victim = project.start(".", "auto", module="tests.support.receivers")
    await asyncio.to_thread(victim.wait_for, "address")
    rig.connect("victim", re.search(r"address (\S+)", victim.output)[1], "gloo")
    (survivor,) = await group_of(rig, "survivor")
    victim.kill()
    await rig.publish()
    await rig.reach("survivor")
    assert_identical(survivor.weights, rig.weights)
    await until(lambda: "victim" in rig.gave_up)


async def test_a_receiver_killed_between_two_buckets_costs_the_survivor_one_retry(rig, project):
    victim = project.start(".", "auto", "die in version 2", module="tests.support.receivers")
    await asyncio.to_thread(victim.wait_for, "address")
    rig.connect("victim", re.search(r"address (\S+)", victim.output)[1], "gloo")
    (survivor,) = await group_of(rig, "survivor")
    await rig.publish()
    await rig.reach("survivor")
    assert victim.wait(10) == -9
    assert survivor.routes == ["stream"] + ["collective"] * 3
    assert (survivor.versions, rig.peers["victim"].version) == ([0, 1, 2], 1)
    assert_identical(survivor.weights, rig.weights)


@pytest.mark.parametrize("route", ["gloo", "grpc"])
async def test_a_receivers_error_reaches_the_sender_and_its_version_stays(rig, route):
    good, bad = await group_of(rig, "good", "bad", route=route)
    bad.meddle = at_bucket(1, explode, times=99)
    await rig.publish()
    await rig.reach("good")
    await until(lambda: rig.gave_up)
    assert "no room for bucket 2" in rig.gave_up["bad"]
    assert (bad.versions, rig.peers["bad"].version) == ([0, 1], 1)
    assert_identical(bad.weights, awkward_weights(1))
    assert_identical(good.weights, rig.weights)


@pytest.mark.parametrize("stage", ["always", "never"])
async def test_corrupt_bytes_never_commit_and_are_sent_again(rig, caplog, stage):
    (sink,) = await group_of(rig, "only", stage=stage)
    sink.meddle = at_bucket(3, lambda bucket: bucket ^ 4)
    await rig.refit()
    assert "the weights have checksum" in caplog.text
    assert (sink.versions, len(sink.sizes)) == ([0, 1, 2], 4)
    assert_identical(sink.weights, rig.weights)


async def test_an_abandoned_broadcast_cannot_write_into_a_later_version(rig):
    (sink,) = await group_of(rig, "only")
    abandoned = []
    sink.meddle = at_bucket(1, lambda bucket: explode(abandoned.append(bucket)))
    await rig.refit()
    abandoned[0].fill_(1)  # As gloo would, when a frozen sender wakes.
    assert_identical(dict(sink.service._receiver._stages.own.views), rig.weights)


async def test_a_delta_on_a_rotten_base_falls_back_to_the_whole_version(rig):
    (sink,) = await group_of(rig, "only")
    sink.service._receiver._stages.own.flat[0] ^= 1
    await rig.refit(nudged(rig.weights, 0))
    assert sink.sizes[-2] < rig.plan.size / 30
    assert sink.sizes[-1] == rig.plan.size
    assert_identical(sink.weights, rig.weights)


async def test_a_new_trainers_version_is_no_delta_on_the_old_trainers(rig):
    (sink,) = await group_of(rig, "only")
    sink.service.follow(Source("second", "127.0.0.1", RefitConfig()))
    await rig.publish(nudged(rig.weights, 0))
    await until(lambda: rig.gave_up)
    assert "follows another trainer" in rig.gave_up["only"]

    second = Rig(incarnation="second")
    await second.publish()
    await second.publish(awkward_weights(1))
    await second.publish(nudged(second.weights, 5))
    second.connect("only", sink.server.address, "gloo")
    await second.reach()
    await second.close()
    assert sink.sizes[-1] == rig.plan.size
    assert_identical(sink.weights, second.weights)


async def test_a_slow_joiner_holds_nobody_finishes_its_version_and_then_takes_a_delta(rig):
    await group_of(rig, "quick")
    gate, joiner = Gate(), await rig.add("joiner")
    joiner.meddle = at_bucket(1, gate)
    await until(gate.reached.is_set)
    for seed in range(3):
        await rig.publish(nudged(rig.weights, seed))
        await rig.reach("quick")
        assert len(rig.sender._snapshots._kept) == 2
    gate.opened.set()
    await rig.reach()
    assert joiner.versions == [1, 4]
    assert joiner.sizes[-1] < rig.plan.size / 8
    assert_identical(joiner.weights, rig.weights)


async def test_a_joiner_enters_the_group_though_versions_come_faster_than_it_can_stream(rig):
    def as_if_the_stream_was_slow(*_):
        peer.catch_up_seconds = 600 if peer.catch_up_seconds else 0

    await group_of(rig, "quick")
    gate, joiner = Gate(), await rig.add("joiner")
    joiner.meddle, peer = at_bucket(1, gate), rig.peers["joiner"]
    peer.on_commit = as_if_the_stream_was_slow
    await until(gate.reached.is_set)
    await rig.publish()
    await rig.reach("quick")
    gate.opened.set()
    await until(lambda: peer in rig.sender._transports["gloo"]._fleet._expected)
    assert joiner.versions == [1]  # It has missed version 2, and waits for the next broadcast.
    await rig.refit()
    assert joiner.routes[:2] == ["stream", "collective"]


async def test_a_joiners_stream_gives_way_to_a_busy_learner_and_is_never_starved(rig, monkeypatch):
    for name, value in ("CHUNK_SIZE", 4096), ("_BURST_SECONDS", 0), ("_PAUSE_SECONDS", 600):
        monkeypatch.setattr(stream, name, value)
    await group_of(rig, "member", route="grpc")
    rig.is_busy = True
    joiner = await rig.add("joiner")
    await until(lambda: joiner.routes)
    await rig.publish()
    await rig.reach("member")
    assert not joiner.versions
    rig.is_busy = False
    await rig.reach()

    rig.is_busy = True
    monkeypatch.setattr(stream, "_PAUSE_SECONDS", 0.01)
    await rig.add("another")
    await rig.reach()


async def test_a_member_that_is_slow_to_load_misses_the_broadcast_and_gets_the_stream(rig):
    quick, slow = await group_of(rig, "quick", "slow")
    gate, swap = Gate(), slow.service._receiver._swap
    slow.service._receiver._swap = lambda *arguments: gate(swap(*arguments))
    await rig.publish()
    await rig.reach("quick")
    await until(gate.reached.is_set)
    set_patience(rig, 0.01)
    for _ in range(2):
        await rig.publish()
        await rig.reach("quick")
    set_patience(rig, 600)
    gate.opened.set()
    await rig.reach()
    await rig.refit()
    assert quick.routes[1:] == ["collective"] * 5
    assert (slow.versions, slow.routes[-2:]) == ([0, 1, 2, 4, 5], ["stream", "collective"])


async def test_a_member_that_freezes_mid_broadcast_is_left_behind_at_the_deadline(
    rig, pass_deadline
):
    good, frozen = await group_of(rig, "good", "frozen")
    frozen.meddle = at_bucket(1, gate := Gate())
    await rig.publish()
    await until(gate.reached.is_set)
    set_patience(rig, 0.01)
    await pass_deadline(aborted=1)
    await rig.reach("good")
    assert_identical(good.weights, rig.weights)
    assert frozen.versions == [0, 1]
    gate.opened.set()


async def test_a_group_that_cannot_form_gives_way_to_the_stream(rig, pass_deadline):
    sink = await rig.add("walled off")
    await rig.refit()
    real_open = sink.service._open

    def open_wrongly(start, context):
        if start.HasField("collective"):
            start.collective.size += 1  # It waits for a rank that never comes.
        return real_open(start, context)

    sink.service._open = open_wrongly
    await rig.publish()
    for attempt in 1, 2:
        await until(lambda attempt=attempt: sink.routes.count("collective") >= attempt)
        await pass_deadline(aborted=attempt)
    await rig.reach()
    assert sink.routes == ["stream", "collective", "collective", "stream"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda shapes: shapes | {"extra": (1,)}, "the plan lacks the tensor extra"),
        (lambda shapes: {n: s for n, s in shapes.items() if n != "fp32"}, "has no tensor fp32"),
        (lambda shapes: shapes | {"fp32": (1, 2)}, r"fp32 has shape \(2,\)"),
    ],
)
async def test_an_unknown_or_missing_name_fails_before_any_byte_is_loaded(rig, change, cause):
    shapes = {name: tuple(tensor.shape) for name, tensor in rig.weights.items()}
    sink = await rig.add("only", shapes=change(shapes))
    await rig.publish()
    await until(lambda: rig.gave_up)
    assert re.search(cause, rig.gave_up["only"])
    assert sink.sizes == sink.versions == []


async def test_many_buckets_make_one_load_and_a_loader_that_keeps_tensors_sees_them_right(rig):
    sink, events = await rig.add("only", stage="never"), []
    await rig.refit()

    def load(weights, version):
        events.append("begin")
        sink.weights = dict(weights)
        events.append("finish")
        return 0.0

    sink.service._receiver._swap = load
    sink.meddle = lambda buckets: (events.append("bucket") or bucket for bucket in buckets)
    await rig.refit()
    assert events == ["begin", *["bucket"] * (rig.plan.size // 1024), "finish"]
    assert_identical(sink.weights, rig.weights)


async def test_the_weights_may_change_as_soon_as_publish_returns(rig):
    (sink,) = await group_of(rig, "only")
    await rig.publish()
    for tensor in rig.weights.values():
        tensor.copy_(torch.zeros_like(tensor))
    await rig.reach()
    assert_identical(sink.weights, awkward_weights(2))


async def test_a_transport_that_cannot_reach_a_receiver_is_refused_with_those_that_can(rig):
    assert [rig.sender.choose_transport(wanted, "") for wanted in ("auto", "grpc")] == [
        "gloo",
        "grpc",
    ]
    with pytest.raises(PacelineError, match="ipc transport cannot reach it; gloo or grpc can"):
        rig.sender.choose_transport("ipc", "some GPU")


@pytest.mark.parametrize("one_fails", [False, True])
async def test_a_crowd_of_joiners_shares_broadcasts_and_holds_nobody_up(
    rig, monkeypatch, one_fails
):
    monkeypatch.setattr(routing, "MAX_STREAMING_JOINERS", 1)
    (serving,) = await group_of(rig, "serving")
    first, gate = await Sink().start(), Gate()
    first.meddle = at_bucket(2, gate)
    rig.connect("first", first.server.address, "gloo")
    await until(gate.reached.is_set)
    crowd = [await Sink().start() for _ in range(3)]
    rig.sinks += [first, *crowd]
    crowd[0].meddle = at_bucket(2, explode, times=2 * one_fails)
    for index, sink in enumerate(crowd):
        rig.connect(f"crowd-{index}", sink.server.address, "gloo")
    await rig.reach("crowd-0", "crowd-1", "crowd-2")
    assert crowd[0].routes == ["collective", *["collective", "stream"] * one_fails]
    assert one_fails or [sink.routes for sink in crowd] == [["collective"]] * 3

    await rig.publish()
    await rig.reach("serving")
    gate.opened.set()
    await rig.reach()
    await rig.refit()
    for sink in serving, first, *crowd:
        assert_identical(sink.weights, rig.weights)
