import dataclasses

import pytest
import yaml

from paceline.config.schema import GrpoConfig
from paceline.report.pace import measure, recent_rows
from paceline.report.verdict import Pace, diagnose
from paceline.run_folder import RunFolder
from paceline.simulation.inputs import ReplicaRates, SimulationInputs, TrainerRates, Work
from paceline.simulation.run import simulate
from tests.support.groups import settings
from tests.support.project import write_rows
from tests.support.records import steps


def pace_of(grpo, replicas, sampling, fixed):
    """The trainer works 10 s a step. `sampling` divides among replicas, and `fixed` does not."""
    replica = ReplicaRates(64, 1 if sampling else 64, decode=fixed, decode_each=sampling / 8)
    inputs = SimulationInputs((Work((1,)),), replica, TrainerRates(1, 10 / 8))
    step = simulate(inputs, grpo, replicas, 50).step
    return Pace(10, step - 10, sampling or replicas * step, replicas, 5, inputs)


@pytest.mark.parametrize(
    ("sampling", "fixed", "replicas", "grpo", "expected", "words"),
    [
        (4, 0, 1, {}, ("trainer", 1), "1 replica is enough"),
        (18, 0, 6, {}, ("trainer", 2), "2 replicas would be enough"),
        (20, 0, 2, {}, ("neither", 2), "Keep 2 replicas"),
        (36, 0, 1, {}, ("replicas", 4), "from 36 s to 10 s"),
        (0, 60, 1, {}, ("replicas", None), "gain little. The slowest groups"),
        # The trainer works for most of these steps, yet faster replicas would gain more.
        (0, 18, 1, {}, ("replicas", None), "gain little. The slowest groups"),
        (0, 42, 1, {"max_lag": 4}, ("replicas", None), "gain little. The slowest groups"),
        (0, 60, 1, {"lead": 1}, ("replicas", None), "max_lag=4 and the default lead"),
        (20, 0, 1, {"max_lag": 0}, ("replicas", None), "max_lag=1, 2 replicas would take 10 s"),
        (40, 0, 8, {"max_lag": 0}, ("trainer", None), "gain little. At grpo.max_lag=0"),
        (20, 0, 1, {"max_lag": 4, "lead": 0}, ("replicas", None), "with grpo.lead=1,"),
    ],
)
def test_the_verdict(sampling, fixed, replicas, grpo, expected, words):
    verdict = diagnose(pace_of(GrpoConfig(**grpo), replicas, sampling, fixed), GrpoConfig(**grpo))
    assert (verdict.bottleneck, verdict.replicas) == expected and words in verdict.advice
    assert "rough" not in verdict.advice


def test_a_trainer_that_waits_for_its_own_refit_is_the_bottleneck():
    replica, trainer = ReplicaRates(64, 64, decode=1), TrainerRates(1, 1 / 8, refit=20)
    inputs = SimulationInputs((Work((1,)),), replica, trainer)
    step = simulate(inputs, GrpoConfig(), 1, 50).step
    assert diagnose(Pace(1, step - 1, 1, 1, 5, inputs), GrpoConfig()).bottleneck == "trainer"


def test_the_verdict_says_when_the_simulator_misses_the_run_itself():
    pace = dataclasses.replace(pace_of(GrpoConfig(), 1, 36, 0), waiting=62)
    assert "is 50% off this run" in diagnose(pace, GrpoConfig()).advice


def measured(root, rows, metrics=(), **sections):
    folder, config = RunFolder(root), settings(**sections)
    folder.config.write_text(yaml.safe_dump(config.model_dump(mode="json")))
    write_rows(folder.timeline, rows)
    write_rows(folder.metrics, metrics)
    return measure(recent_rows(folder), config.grpo)


def test_the_records_become_the_simulators_inputs(tmp_path):
    metrics = [{"step": n, "time/refit": 3, "time/refit_pause": 0.1} for n in range(1, 7)]
    pace = measured(
        tmp_path,
        steps(6, [(18, 9)] * 3),
        metrics,
        grpo={"prompts_per_step": 3},
        algorithm={"dynamic_sampling": True},
    )
    assert (pace.working, pace.waiting, pace.sampling, pace.steps) == (2, 18, 18, 3)
    assert pace.inputs.groups == (Work((9,), 1),) * 9
    # The load never varied, so all the time is put down to the tokens.
    assert pace.inputs.replica == ReplicaRates(64, 16, 2, decode_each=pytest.approx(18 / 27))
    assert pace.inputs.trainer == TrainerRates(
        8192, 1.5 / 30, update=0.5, refit=3, pause=pytest.approx(0.1), refills=24
    )


@pytest.mark.parametrize(("replicas", "crowding"), [(1, 1), (2, 0)])
def test_only_a_lone_replica_is_found_to_share_the_learners_device(tmp_path, replicas, crowding):
    rows = []
    for step, (took, tokens) in enumerate([(4, 2), (10, 5), (14, 9), (18, 13)] * 2, start=1):
        # A token takes 2 s in the first half of a step, and 1 s once the learner stops.
        [row], at = steps(1, [(took, tokens)], first=step, replicas=replicas), 20 * step
        rows.append(row | {"trainer": [["learn", at, at + 10], ["wait", at + 10, at + 20]]})
    pace = measured(tmp_path, rows, grpo={"prompts_per_step": 1, "max_lag": 0})
    assert pace.inputs.replica.crowding == pytest.approx(crowding, abs=0.05)


def test_more_replicas_help_a_queue_but_not_long_completions(tmp_path):
    def advice(lasting, decoding=None):
        grpo, rows = {"prompts_per_step": 6, "max_lag": 0}, steps(3, lasting, decoding=decoding)
        return diagnose(measured(tmp_path, rows, grpo=grpo), GrpoConfig(**grpo)).advice

    queued = [(6 * (1 + place // 2), 9) for place in range(6)]
    assert "cut a step from 20 s" in advice(queued, [[9, 54, 0.01]] + [[0, 0, 0]] * 5)
    assert "gain little" in advice([(n, n) for n in range(3, 19, 3)])


def test_records_without_timed_steps_still_give_the_runs_own_step(tmp_path):
    rows, grpo = list(steps(3, [(18, 9)])), {"prompts_per_step": 1, "max_lag": 0}
    for row in rows:
        del row["groups"][0]["decoding"]
    inputs = measured(tmp_path, rows, grpo=grpo).inputs
    assert simulate(inputs, GrpoConfig(**grpo), 1, 5).step == pytest.approx(20)


def test_only_the_last_start_and_the_newest_settled_fleet_count(tmp_path):
    grpo, group = {"prompts_per_step": 1}, [(1, 1)]
    rows = [
        *steps(9, group, replicas=2, origin=1),
        *steps(9, group, first=10),
        *steps(4, group, first=19, replicas=2),
        *steps(3, group, first=23, replicas=7),
    ]
    pace = measured(tmp_path, rows, grpo=grpo)
    assert (pace.replicas, pace.steps) == (2, 4)
    assert measured(tmp_path, rows[:3], grpo=grpo) is None
    assert measured(tmp_path, rows[:4], grpo=grpo).steps == 1
