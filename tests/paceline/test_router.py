from collections import Counter

from paceline.router import ReplicaState, Router


def router_of(count, capacity=8, version=0):
    replicas = [ReplicaState(capacity=capacity, version=version) for _ in range(count)]
    router = Router(replicas)
    router.open()
    return router, replicas


def route(router, versions, avoid=()):
    """Submits a prompt for each version, named by that version, and returns what can start."""
    for version in versions:
        router.submit(version, version, avoid)
    return list(router.assign())


def test_new_prompts_are_shared_though_one_replica_commits_first():
    router, (a, b) = router_of(2)
    a.version = 1
    assert not router.has_spread(1) and not route(router, [1] * 6)
    b.version = 1
    assert router.has_spread(1)
    router.open()
    assert Counter(router.assign()) == {(1, a): 3, (1, b): 3}


def test_a_slow_or_draining_replica_gets_no_new_work():
    router, (quick, _slow, draining) = router_of(3)
    quick.version = draining.version = 1
    draining.draining = True
    router.open()
    assert route(router, [1] * 4) == [(1, quick)] * 4


def test_the_most_urgent_prompt_gets_the_next_free_slot():
    router, (only,) = router_of(1, capacity=1, version=2)
    assert route(router, [2]) == [(2, only)]
    assert not route(router, [2, 1])
    router.release(only)
    assert list(router.assign()) == [(1, only)] and only.load == 1


def test_prompts_of_one_version_start_in_the_order_of_their_arrival():
    router, _ = router_of(1)
    for name in "cab":
        router.submit(name, 0)
    assert [name for name, _ in router.assign()] == list("cab")


def test_a_retry_avoids_the_replica_that_failed_unless_it_is_the_only_one():
    router, (a, b) = router_of(2, capacity=2)
    assert [replica for _, replica in route(router, [0] * 3, avoid=[a])] == [b, b, a]


def test_load_is_measured_against_capacity():
    router, (small, large) = router_of(2, capacity=2)
    large.capacity = 6
    assert Counter(replica for _, replica in route(router, [0] * 4)) == {small: 1, large: 3}


def test_generate_tries_the_least_busy_first_and_skips_those_that_cannot_answer():
    router, replicas = router_of(5)
    busy, idle, leaving, empty, draining = replicas
    busy.load, busy.generations, leaving.load = 1, 1, 1
    empty.version, draining.draining = None, True
    candidates = router.generate_candidates()
    assert next(candidates) is idle
    replicas.remove(leaving)
    assert list(candidates) == [busy]


def test_a_reserved_replica_takes_the_held_out_prompts_alone_until_it_drains():
    router, (a, b) = router_of(2, capacity=2)
    a.is_reserved, b.version = True, 1
    assert router.has_spread(1)
    router.open()
    for _ in range(3):
        router.submit("held out", 0, held_out=True)
    assert route(router, [0]) == [(0, b), ("held out", a), ("held out", a)]
    a.draining = True
    assert list(router.assign()) == [("held out", b)]
