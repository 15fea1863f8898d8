"""The simulator against cases that can be worked out on paper."""

import dataclasses
import random

import numpy as np
import pytest

from paceline.config.schema import Grpo
from paceline.simulation import fit as fit_module
from paceline.simulation.clock import Clock
from paceline.simulation.fit import Visit, fit, replay, with_delays
from paceline.simulation.inputs import Inputs, ReplicaRates, TrainerRates, Work
from paceline.simulation.replica import Job, Replica
from paceline.simulation.run import simulate
from paceline.simulation.simplex import minimise

LIMITS = ReplicaRates(max_running=8, capacity=8)


def seconds(rates, *arrivals):
    visits = [Visit("a", began, 0, Work(lengths)) for began, lengths in arrivals]
    found = replay(visits, dataclasses.replace(LIMITS, **rates))
    return pytest.approx([found[visit] for visit in visits])


def test_a_decode_step_costs_more_the_more_completions_run():
    rates = {"decode": 1, "decode_each": 0.5}
    assert seconds(rates, (0, (2, 6))) == [2 * 2 + 4 * 1.5]
    # The second joins after two steps, and is there for three.
    assert seconds(rates, (0, (6,)), (3, (3,))) == [3 + 3 * 2 + 1.5, 3 * 2]


def test_groups_queue_for_room_in_the_batch_and_for_a_scorer():
    groups = [(0, (2, 4))] * 3
    assert seconds({"decode": 1, "max_running": 3}, *groups) == [4, 6, 8]
    assert seconds({"decode": 1, "max_running": 1}, *groups) == [4, 8, 12]
    assert seconds({"decode": 1, "score": 10, "scorers": 2}, *groups) == [14, 14, 24]


def run(replicas=1, lag=0, lead=None, groups=None, replica=(), **trainer):
    """Four groups take one replica 40 s, and the trainer 8 s."""
    inputs = Inputs(
        groups or (Work((5, 5)),),
        dataclasses.replace(LIMITS, **{"decode_each": 1} | dict(replica)),
        TrainerRates(**{"micro_batch_tokens": 1000, "learn_each": 0.2} | trainer),
    )
    return simulate(inputs, Grpo(prompts_per_step=4, max_lag=lag, lead=lead), replicas, 24)


@pytest.mark.parametrize(
    ("settings", "step", "waiting"),
    [
        ({}, 48, 40),
        ({"replicas": 4}, 18, 10),
        ({"replicas": 64}, 18, 10),
        ({"replicas": 4, "update": 1, "refit": 2, "refit_each": 0.5, "pause": 1}, 24, 15),
        ({"replicas": 4, "refit": 2, "save": 2}, 20, 10),
        ({"replicas": 4, "control": 3}, 30, 22),
        ({"replica": {"capacity": 1}, "micro_batch_tokens": 10}, 42, 34),
        ({"lag": 1, "replica": {"capacity": 1}}, 40, 32),
        ({"lag": 4, "replicas": 8}, 8, 0),
        ({"lag": 4, "lead": 0, "replicas": 8}, 18, 10),
    ],
)
def test_a_step_is_what_its_parts_add_up_to(settings, step, waiting):
    outcome = run(**settings)
    assert (outcome.step, outcome.waiting) == pytest.approx((step, waiting))


def test_the_learner_slows_a_lone_replica_while_it_works_and_no_larger_fleet():
    # Each group is learned from for 2 s, in which the next makes 2/3 of a step and not a whole one.
    settings = {"replica": {"capacity": 1, "crowding": 1}, "micro_batch_tokens": 10}
    assert run(**settings).step == pytest.approx(42 + 3 * 2 / 3)
    assert run(replicas=2, **settings).step == pytest.approx(24)


def test_lag_counts_the_versions_that_a_token_waits():
    assert run().lag == 0
    assert run(lag=4, replicas=64, learn_each=10).lag == pytest.approx(2)


def test_a_swap_pauses_a_completion_and_gives_the_rest_of_it_the_new_version():
    clock, ends = Clock(), []
    replica = Replica(clock, dataclasses.replace(LIMITS, decode=1))
    replica.add(job := Job(Work((2, 10)), lambda _: ends.append(clock.now)))
    clock.at(4, lambda: replica.swap(3, pause=0.5))
    clock.run()
    assert ends == [10.5] and (job.first_version, job.summed_versions) == (0, 6 * 3)


def test_slack_in_the_lag_lets_the_trainer_pass_a_straggler():
    groups = (Work((5, 5), delay=18), *[Work((5, 5))] * 11)
    tight, slack = (run(64, lag, 2, groups).step for lag in (2, 4))
    # Every third step waits: 12 s for the straggler, or 2 s for a group of the next batch.
    assert (tight, slack) == pytest.approx((8 + 12 / 3, 8 + 2 / 3), rel=0.01)


def test_a_refit_that_outlasts_a_step_skips_versions():
    outcome = run(replicas=64, lag=8, refit=12)
    assert outcome.step == pytest.approx(8, rel=0.02) and 12 < outcome.refit < 24


def test_flat_groups_are_replaced_until_the_refills_run_out():
    flat = (Work((5, 5), is_flat=True),)
    assert [run(groups=flat, refills=n).waiting for n in (0, 4)] == pytest.approx([40, 80])


def recorded(rates, learning=()):
    dice = random.Random(0)
    works = [Work(tuple(1 + int(dice.expovariate(0.1)) for _ in range(2))) for _ in range(96)]
    visits = [Visit("ab"[n % 2], n // 12 * 15, 0, work) for n, work in enumerate(works)]
    took = replay(visits, rates, learning)
    return [dataclasses.replace(visit, ended=visit.began + took[visit]) for visit in visits]


@pytest.mark.parametrize("rates", [(0.3, 0, 0), (0, 0.1, 0), (0, 0, 2), (0.1, 0.05, 1)])
@pytest.mark.parametrize("most", [4096, 64])
def test_the_fit_tells_decoding_from_load_and_from_scoring(rates, most, monkeypatch):
    monkeypatch.setattr(fit_module, "MAX_COMPLETIONS", most)
    found = fit(recorded(ReplicaRates(8, 8, 1, *rates)), LIMITS)
    for value, truth, unit in zip(
        dataclasses.astuple(found)[3:6], rates, (0.3, 0.1, 2), strict=True
    ):
        assert value == pytest.approx(truth, abs=unit / 5)


@pytest.mark.parametrize("crowding", [0, 0.4])
def test_the_fit_tells_a_shared_device_from_one_of_the_replicas_own(crowding):
    learning = [(began, began + 6) for began in range(0, 200, 13)]
    truth = dataclasses.replace(LIMITS, decode=0.1, decode_each=0.05, crowding=crowding)
    found = fit(recorded(truth, learning), LIMITS, learning)
    assert dataclasses.astuple(found) == pytest.approx(dataclasses.astuple(truth), abs=0.02)


def kept_full(rates, seed):
    """A new group goes out whenever one comes back."""
    clock, dice, visits = Clock(), random.Random(seed), []
    replica = Replica(clock, rates)

    def send():
        work, began = Work(tuple(1 + int(dice.expovariate(1 / 16)) for _ in range(4))), clock.now

        def back(_):
            visits.append(Visit("a", began, clock.now, work))
            if len(visits) < 200:
                send()

        replica.add(Job(work, back))

    for _ in range(rates.capacity):
        send()
    clock.run()
    return visits


@pytest.mark.parametrize("seed", range(4))
def test_the_fit_finds_a_small_batchs_cost_from_a_replica_that_is_kept_full(seed):
    found = fit(kept_full(ReplicaRates(32, 16, 1, 15e-3, 2e-3, 0.04), seed), ReplicaRates(32, 16))
    assert (found.decode, found.decode_each) == pytest.approx((15e-3, 2e-3), rel=0.1)


def test_the_search_follows_a_curved_valley():
    found = minimise(lambda p: (1 - p[0]) ** 2 + 100 * (p[1] - p[0] ** 2) ** 2, -np.eye(3, 2))
    assert found == pytest.approx([1, 1], abs=0.02)


def test_a_straggler_keeps_its_delay_and_leaves_the_rates_alone():
    visits = recorded(dataclasses.replace(LIMITS, decode_each=0.1))
    visits[20] = dataclasses.replace(visits[20], ended=visits[20].ended + 100)
    delays = [work.delay for work in with_delays(visits, fit(visits, LIMITS))]
    assert delays.pop(20) == pytest.approx(100, abs=1) and not any(delays)
