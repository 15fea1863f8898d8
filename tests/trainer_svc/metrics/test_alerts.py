import pytest

from tests.support.groups import settings
from trainer_svc.metrics.alerts import Alerts

FRESH = "mismatch/token_mult_prob_error/fresh"
SOUND = {
    "reward/mean": 0.4,
    "reward/flat_groups": 0.5,
    "reward/unscored": 0,
    "completions/truncated": 0.1,
    "lag/max": 1,
    "mismatch/gen_kl_error": 0.002,
    FRESH: 1.04,
}
FLAT = {"reward/flat_groups": 0.95, "reward/mean": 0.0}


@pytest.fixture
def warnings(caplog):
    def of(changes):
        health = Alerts(settings())
        health.watch({"step": 0, "eval/reward": 0.0})
        for step, change in enumerate(changes, 1):
            health.watch(SOUND | change | {"step": step})
        return caplog.messages

    return of


def test_a_few_bad_steps_are_no_cause(warnings):
    bad = FLAT | {FRESH: None, "mismatch/gen_kl_error": 50.0}
    assert warnings([{}, {}, {}, bad, bad] * 10) == []


def test_flat_groups_are_no_cause_with_a_teacher(warnings):
    assert warnings([FLAT | {"teacher/kl": 0.3}] * 20) == []


@pytest.mark.parametrize(
    ("change", "step", "cure"),
    [
        ({FRESH: 1.3}, 1, "model.dtype=float32"),
        ({FRESH: None}, 1, "model.dtype=float32"),
        ({"mismatch/gen_kl_error": 0.5}, 10, "trainer.lr"),
        (FLAT, 10, "too hard"),
        (FLAT | {"reward/mean": 0.99}, 10, "too easy"),
        (FLAT | {"completions/truncated": 0.8}, 10, "sampling.max_new_tokens"),
        (FLAT | {"reward/unscored": 64, "reward/mean": None}, 10, "no reward"),
    ],
)
def test_a_lasting_fault_is_named_once_with_its_cure(warnings, change, step, cure):
    [warning] = warnings([change] * 100)
    assert warning.startswith(f"Step {step}:") and cure in warning


def test_it_returns_ever_more_rarely(warnings):
    steps = [warning.partition(":")[0] for warning in warnings([FLAT] * 1000)]
    assert steps == [f"Step {step}" for step in (10, 110, 220, 440, 880)]
