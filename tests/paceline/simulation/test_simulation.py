"""The simulator against cases that can be worked out on paper."""

import dataclasses
import random

import pytest

from paceline.config.schema import GrpoConfig
from paceline.simulation import fit as fit_module
from paceline.simulation.clock import Clock
from paceline.simulation.decoding import DecodeInterval, with_decode_rates
from paceline.simulation.fit import Visit, replay, with_delays, with_score
from paceline.simulation.inputs import ReplicaRates, SimulationInputs, TrainerRates, Work
from paceline.simulation.replica import Job, SimulatedReplica
from paceline.simulation.run import simulate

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
    inputs = SimulationInputs(
        groups or (Work((5, 5)),),
        dataclasses.replace(LIMITS, **{"decode_each": 1} | dict(replica)),
        TrainerRates(**{"micro_batch_tokens": 1000, "learn_each": 0.2} | trainer),
    )
    return simulate(inputs, GrpoConfig(prompts_per_step=4, max_lag=lag, lead=lead), replicas, 24)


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
    replica = SimulatedReplica(clock, dataclasses.replace(LIMITS, decode=1))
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


LEARNING = [(began, began + 0.25) for began in range(400)]


def timed(decode, decode_each, crowding, loads=(8, 512), learning=LEARNING, seed=0, noise=0.1):
    """An engine's intervals. `noise` is the relative spread of each one's time."""
    rng, now, intervals = random.Random(seed), 0.0, []
    for _ in range(400):
        began, steps, running = now, rng.randint(5, 30), rng.randint(*loads)
        factor = rng.gauss(1, noise)
        for _ in range(steps):
            shares_gpu = any(start <= now < end for start, end in learning)
            now += factor * (decode + decode_each * running + crowding * shares_gpu)
        intervals.append(DecodeInterval(now, steps, steps * running, now - began))
    return intervals


def decode_rates(intervals, learning=LEARNING):
    found = with_decode_rates(LIMITS, intervals, learning)
    return found.decode, found.decode_each, found.crowding


@pytest.mark.parametrize(
    "truth", [(3e-3, 0, 0), (0, 3e-5, 0), (3e-3, 3e-5, 0), (3e-3, 3e-5, 2.5e-3)]
)
def test_timed_steps_give_a_steps_cost_its_loads_and_a_shared_devices(truth):
    for found, real, unit in zip(
        decode_rates(timed(*truth)), truth, (3e-3, 3e-5, 2.5e-3), strict=True
    ):
        assert found == pytest.approx(real, abs=0.15 * unit)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("noise", "within"), [(0, 0.1), (0.1, 0.15)])
def test_a_small_batchs_cost_is_found_from_a_replica_that_never_ran_one(seed, noise, within):
    found = decode_rates(timed(3e-3, 3e-5, 0, (100, 400), seed=seed, noise=noise))
    assert found == pytest.approx((3e-3, 3e-5, 0), rel=within)


def test_rates_that_cannot_be_told_apart_go_to_the_tokens_first_and_to_crowding_last():
    assert decode_rates(timed(3e-3, 3e-5, 0, (100, 100))) == pytest.approx((0, 6e-5, 0), rel=0.05)
    always = [(0, 400)]
    found = decode_rates(timed(3e-3, 3e-5, 2e-3, learning=always), always)
    assert found == pytest.approx((5e-3, 3e-5, 0), rel=0.15)


def test_no_rate_is_negative_and_a_replica_that_timed_nothing_gives_none():
    assert decode_rates(timed(9e-3, -1e-5, 0))[1:] == (0, 0)
    assert decode_rates([DecodeInterval(1, 0, 0, 0)]) == (0, 0, 0)


def recorded(rates):
    rng = random.Random(0)
    works = [Work(tuple(1 + int(rng.expovariate(0.1)) for _ in range(2))) for _ in range(96)]
    visits = [Visit("ab"[n % 2], n // 12 * 15, 0, work) for n, work in enumerate(works)]
    took = replay(visits, rates)
    return [dataclasses.replace(visit, ended=visit.began + took[visit]) for visit in visits]


@pytest.mark.parametrize("rates", [(0.3, 0, 0), (0, 0.1, 0), (0, 0, 2), (0.1, 0.05, 1)])
@pytest.mark.parametrize("most", [4096, 64])
def test_a_replay_tells_scoring_from_decoding_and_from_queues(rates, most, monkeypatch):
    monkeypatch.setattr(fit_module, "MAX_COMPLETIONS", most)
    truth = ReplicaRates(8, 8, 1, *rates)
    found = with_score(recorded(truth), dataclasses.replace(truth, score=0))
    assert found.score == pytest.approx(truth.score, abs=0.02)


def test_a_straggler_keeps_its_delay_and_leaves_the_rates_alone():
    visits = recorded(rates := dataclasses.replace(LIMITS, decode_each=0.1))
    visits[20] = dataclasses.replace(visits[20], ended=visits[20].ended + 100)
    delays = [work.delay for work in with_delays(visits, with_score(visits, rates))]
    assert delays.pop(20) == pytest.approx(100, abs=1) and not any(delays)
