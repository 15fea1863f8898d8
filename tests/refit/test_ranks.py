"""Refits between real processes, with several ranks on either side."""

import signal
from pathlib import Path

import pytest

from tests.support.receivers import CPU, until
from tests.support.split import SplitRig

pytestmark = pytest.mark.slow

BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]


async def whole_then_delta(project, ranks, shares, transport):
    rig = SplitRig(project, ranks, shares, transport)
    for name, route, stage in ("a", None, "auto"), ("b", None, "always"), ("far", "grpc", "never"):
        await rig.add(name, route, stage)
    staged = []
    for seed, nudges in (0, 0), (1, 0), (1, 1):
        await rig.publish(seed, nudges)
        staged.append(await rig.check("a", "b", "far"))
    return rig.plan.size, staged, rig.routes("a"), rig.routes("far")


@pytest.mark.parametrize("transport", BACKENDS)
@pytest.mark.parametrize(("ranks", "shares"), [(4, 2), (2, 3)])
def test_each_rank_stages_only_its_share_or_its_delta_and_loads_all(
    project, ranks, shares, transport
):
    size, (*wholes, deltas), near, far = project.call(
        whole_then_delta, project, ranks, shares, transport
    )
    assert wholes == [dict.fromkeys(["a", "b", "far"], [size // shares] * shares)] * 2
    assert all(0 < delta < size / shares / 20 for sizes in deltas.values() for delta in sizes)
    # Even a joiner takes no stream, and only a broadcast stops the engine.
    assert (near, far) == (["collective_paused"] * 3, ["stream"] * 3)


async def into_one_rank(project, transport):
    rig = SplitRig(project, 3, 1, transport, home=CPU)
    await rig.add("unstaged", stage="never")
    for seed in range(2):
        await rig.publish(seed)
        await rig.check("unstaged")
    return rig.routes("unstaged")


@pytest.mark.parametrize("transport", BACKENDS)
def test_a_replica_without_a_stage_gets_the_ranks_parts_in_order(project, transport):
    assert project.call(into_one_rank, project, transport) == ["collective"] * 2


async def with_faults(project, transport):
    rig = SplitRig(project, 2, 2, transport)
    for name in "good", "bad":
        await rig.add(name)
    await rig.publish(0)
    await rig.check("good", "bad")
    victim = rig.replicas["bad"][1]

    async def publish_into(process, trap):
        (path := Path(f"trap-{process.pid}")).write_text(trap)
        await rig.publish(rig.version + 1)
        await until(lambda: not path.exists())

    await publish_into(victim, "receiving FLIP")
    await rig.check("good", "bad")

    await publish_into(victim, "receiving STOP")
    rig.sender.remove(peer := rig.peers["bad"])  # As when its lease ends.
    await rig.check("good")
    assert peer.version == rig.version - 1
    victim.send_signal(signal.SIGCONT)
    rig.sender.add(peer)
    await rig.check("bad")

    await publish_into(victim, "receiving KILL")
    await rig.check("good")
    await until(lambda: "bad" in rig.gave_up)
    return rig.version, peer.version, set(rig.routes("good"))


@pytest.mark.parametrize("transport", BACKENDS)
def test_one_ranks_flipped_bit_freeze_or_death_commits_nothing_and_spares_the_rest(
    project, transport
):
    assert project.call(with_faults, project, transport) == (3, 2, {"collective_paused"})
