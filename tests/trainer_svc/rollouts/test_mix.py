import json
from collections import Counter

import pytest

from paceline.checks.preflight import EnvironmentInputs, RunInputs
from paceline.config import Config, load_config
from paceline.errors import PacelineError
from trainer_svc.rollouts.ledger import Ledger
from trainer_svc.rollouts.mix import Mix

ROWS = {"a": 7, "b": 5, "c": 9}
SECTIONS = {"model": {"name": "m"}, "data": {"train": "rows"}, "reward": "math"}


def config_of(weights, *overrides):
    environments = [{"name": name, "weight": weight} for name, weight in weights.items()]
    return load_config(SECTIONS | {"environments": environments}, overrides)


def mix_of(state=None, seed=0, submitted=(), **weights):
    config = config_of(weights, f"run.seed={seed}")
    return Mix.of(config, ROWS, Counter(submitted), json.loads(json.dumps(state)))


def train(mix, count):
    drawn = [mix.draw() for _ in range(count)]
    for prompt in drawn:
        mix.settle(*prompt, "trained")
    return drawn


def shares(drawn):
    return Counter(name for name, _, _ in drawn)


def test_the_mix_follows_the_weights_and_the_seed_but_not_the_order_of_the_list():
    drawn = train(mix_of(a=3, b=1, c=4), 64)
    for start in range(0, 64, 8):
        assert shares(drawn[start : start + 8]) == {"a": 3, "b": 1, "c": 4}
    assert train(mix_of(c=4, b=1, a=3), 64) == drawn != train(mix_of(seed=1, a=3, b=1, c=4), 64)
    assert sorted(row for name, epoch, row in drawn if (name, epoch) == ("a", 1)) == [*range(7)]


def test_an_environment_that_is_slow_or_loses_prompts_keeps_its_share():
    mix, slow, trained = mix_of(a=1, b=1, c=1), [], Counter()
    for turn in range(120):
        prompt = mix.draw()
        if prompt[0] == "a":
            slow.append(prompt)
        else:
            outcome = "filtered" if prompt[0] == "b" and turn % 2 else "trained"
            mix.settle(*prompt, outcome)
            trained[prompt[0]] += outcome == "trained"
    counts = len(slow), *trained.values()
    assert mix.outcomes["filtered"] > 10 and max(counts) - min(counts) <= 1


def test_a_resume_draws_what_was_in_flight_and_goes_on_as_if_never_stopped():
    whole, mix = train(mix_of(a=3, b=1), 40), mix_of(a=3, b=1)
    before = train(mix, 10)
    in_flight = [mix.draw() for _ in range(6)]
    mix.settle(*in_flight[4], "trained")
    after = train(mix_of(mix.state(), a=3, b=1), 29)
    assert sorted([*before, in_flight[4], *after]) == sorted(whole)
    assert after[5:] == whole[16:]


def test_new_weights_hold_from_the_resume_on():
    train(mix := mix_of(a=9, b=1), 100)
    assert shares(train(mix_of(mix.state(), a=1, b=1), 10)) == {"a": 5, "b": 5}


def test_submitted_prompts_go_first_and_take_no_share():
    drawn = train(mix_of(submitted="bbb", a=1, b=1), 7)
    assert drawn[:3] == [("b", 0, 5), ("b", 0, 6), ("b", 0, 7)]
    assert shares(drawn[3:]) == {"a": 2, "b": 2}


def test_a_run_without_environments_keeps_the_order_and_the_state_of_format_1():
    state = {"next": 4, "unsettled": [], "outcomes": {"trained": 4}}
    mix = Mix.of(load_config(SECTIONS, ["run.seed=7"]), {"default": 6}, Counter(), state)
    assert mix.state() == state
    assert [row for _, _, row in train(mix, 8)] == [4, 2, 3, 2, 0, 1, 5, 4]


def test_solved_prompts_stay_out_after_a_resume_until_none_is_left(caplog):
    ledger = Ledger(4, 0, False, solved_at=1)
    for outcome, reward in ("trained", 1), ("trained", 0.9), ("skipped", None), ("filtered", 2):
        ledger.settle(*ledger.draw(), outcome, reward)
    assert Ledger(4, 0, False, ledger.state()).draw() == (1, 0)  # The setting was taken away.
    ledger = Ledger(4, 0, False, json.loads(json.dumps(ledger.state())), solved_at=1)
    assert [ledger.draw() for _ in range(3)] == [(1, 1), (1, 2), (2, 1)]
    assert ledger.outcomes["solved"] == 3 and not caplog.text
    ledger.settle(1, 1, "trained", 1)
    assert [ledger.draw()[1] for _ in range(3)] == [2, 3, 0]
    assert "All 3 prompts were solved" in caplog.text


@pytest.mark.parametrize(
    ("weights", "epochs", "steps"),
    [({"a": 1}, 4, 7), ({"a": 1}, 1, 2), ({"b": 0.1}, 0.8, 1), ({"a": 3, "b": 1}, 2, 10)],
)
def test_epochs_take_the_steps_that_draw_every_environments_rows_so_often(weights, epochs, steps):
    config = config_of(weights, f"grpo.epochs={epochs}", "grpo.prompts_per_step=4")
    sent = Config.model_validate_json(config.model_dump_json())
    inputs = RunInputs(
        {name: EnvironmentInputs(range(ROWS[name]), None, "") for name in weights}, {}
    )
    assert inputs.resolve(sent).grpo.steps == steps
    drawn = shares(train(mix_of(**weights), 4 * steps))
    assert all(drawn[name] >= epochs * ROWS[name] for name in weights)


def test_steps_and_epochs_are_not_both_set():
    with pytest.raises(PacelineError, match="grpo: set steps or epochs, not both"):
        load_config(SECTIONS, ["grpo.steps=100", "grpo.epochs=2"])
