import asyncio
from collections import Counter

from trainer_svc.fleet import router as fleet_module
from trainer_svc.fleet.router import Fleet, ReplicaHandle


def fleet_of(*names, capacity=8):
    fleet = Fleet()
    for name in names:
        fleet.add(ReplicaHandle(name, "", None, capacity))
        fleet.committed(fleet.replicas[name], 0, "")
    return fleet


async def ask(fleet, versions, avoid=()):
    """Holds a slot for each version. Returns the tasks, and a live list of who got which."""
    given = []

    async def hold(version):
        async with fleet.slot(version, avoid) as replica:
            given.append((version, replica.name))
            await asyncio.sleep(60)

    tasks = [asyncio.create_task(hold(version)) for version in versions]
    await asyncio.sleep(0.01)
    return tasks, given


async def test_new_prompts_are_shared_though_one_replica_commits_first(monkeypatch):
    monkeypatch.setattr(fleet_module, "SPREAD_SECONDS", 60)
    fleet = fleet_of("a", "b")
    _tasks, given = await ask(fleet, [1] * 6)
    for replica in fleet.replicas.values():
        assert not given
        fleet.committed(replica, 1, "")
        await asyncio.sleep(0.01)
    assert Counter(given) == {(1, "a"): 3, (1, "b"): 3}


async def test_a_slow_or_draining_replica_gets_no_new_work_and_holds_nobody(monkeypatch):
    monkeypatch.setattr(fleet_module, "SPREAD_SECONDS", 0)
    fleet = fleet_of("quick", "slow", "draining")
    fleet.replicas["draining"].draining = True
    for name in "quick", "draining":
        fleet.committed(fleet.replicas[name], 1, "")
    _tasks, given = await ask(fleet, [1] * 4)
    await asyncio.sleep(0.01)
    assert given == [(1, "quick")] * 4


async def test_the_most_urgent_prompt_gets_the_next_free_slot():
    fleet = fleet_of("a", capacity=1)
    fleet.committed(fleet.replicas["a"], 2, "")
    tasks, given = await ask(fleet, [2, 2, 1, 0])
    for task in tasks[3], tasks[0]:
        task.cancel()
        await asyncio.sleep(0.01)
    assert given == [(2, "a"), (1, "a")]
    assert fleet.replicas["a"].load == 1


async def test_a_retry_avoids_the_replica_that_failed_unless_it_is_the_only_one():
    fleet = fleet_of("a", "b", capacity=2)
    _tasks, given = await ask(fleet, [0] * 3, avoid=[fleet.replicas["a"]])
    assert [name for _, name in given] == ["b", "b", "a"]
