"""The router on the event loop. The tests wait for results, and never for the clock."""

import asyncio
from collections import Counter

from trainer_svc.fleet import fleet as fleet_module
from trainer_svc.fleet.fleet import Fleet, ReplicaHandle


def fleet_of(*names, capacity=8):
    fleet = Fleet()
    for name in names:
        fleet.add(ReplicaHandle(name, "", None, None, capacity=capacity))
        fleet.committed(fleet.replicas[name], 0, "")
    return fleet


async def ask(fleet, versions):
    """Holds a slot for each version. Returns the tasks, and a queue of who got which."""
    given, all_asked = asyncio.Queue(), asyncio.Event()

    async def hold(index, version):
        if index == len(versions) - 1:
            all_asked.set()
        async with fleet.slot(version) as replica:
            given.put_nowait((version, replica.name))
            await asyncio.Future()

    tasks = [asyncio.create_task(hold(*item)) for item in enumerate(versions)]
    await all_asked.wait()
    return tasks, given


async def test_new_prompts_are_shared_though_one_replica_commits_first(monkeypatch):
    monkeypatch.setattr(fleet_module, "SPREAD_SECONDS", 3600)
    fleet = fleet_of("a", "b")
    tasks, given = await ask(fleet, [1] * 6)
    for replica in fleet.replicas.values():
        assert not any(other.load for other in fleet.replicas.values())
        fleet.committed(replica, 1, "")
    assert Counter([await given.get() for _ in tasks]) == {(1, "a"): 3, (1, "b"): 3}


async def test_a_slow_or_draining_replica_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(fleet_module, "SPREAD_SECONDS", 0)
    fleet = fleet_of("quick", "slow", "draining")
    fleet.replicas["draining"].draining = True
    for name in "quick", "draining":
        fleet.committed(fleet.replicas[name], 1, "")
    tasks, given = await ask(fleet, [1] * 4)
    assert [await given.get() for _ in tasks] == [(1, "quick")] * 4


async def test_a_cancelled_prompt_gives_up_its_slot_or_its_wait():
    fleet = fleet_of("a", capacity=1)
    fleet.committed(fleet.replicas["a"], 2, "")
    tasks, given = await ask(fleet, [2, 2, 1, 0])
    for task in tasks[3], tasks[0]:
        task.cancel()
    assert [await given.get(), await given.get()] == [(2, "a"), (1, "a")]
    assert given.empty() and fleet.replicas["a"].load == 1


async def test_a_wait_ends_when_the_last_replica_leaves():
    fleet = fleet_of("a", "b")
    for replica in fleet.replicas.values():
        asyncio.get_running_loop().call_soon(fleet.remove, replica)
    await fleet.wait_until(lambda: not fleet.replicas)
    assert not fleet.replicas
