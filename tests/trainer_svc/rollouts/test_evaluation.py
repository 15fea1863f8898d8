import dataclasses
import itertools

import numpy as np
import pytest

from paceline.config import load_config
from paceline.types import Group, Prompt
from tests.support.groups import completion, group
from trainer_svc.rollouts.evaluation import pass_at, summary


def config_of(**settings):
    data = {"train": "a", "eval": "b"}
    return load_config({"model": {"name": "m"}, "data": data, "reward": "math", "eval": settings})


@pytest.mark.parametrize("passed", range(7))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass(passed):
    for k in range(1, 7):
        subsets = [min(subset) < passed for subset in itertools.combinations(range(6), k)]
        assert pass_at(k, 6, passed) == pytest.approx(sum(subsets) / len(subsets))


def test_an_unscored_completion_is_out_of_the_mean_and_has_not_passed():
    rewards = [[1.0, 0.35, None], [0.0, 0.35, 0.35]]
    groups = [group([1], [completion([5], reward) for reward in row]) for row in rewards]
    found = summary(groups, config_of(samples=3))
    assert (found["eval/reward"], found["eval/completions"]) == (pytest.approx(0.41), 5)
    assert [found[f"eval/pass@{k}"] for k in (1, 2, 3)] == pytest.approx([1 / 6, 1 / 3, 1 / 2])
    assert summary(groups, config_of(samples=3, pass_reward=0.3))["eval/pass@3"] == 1


def test_without_a_reward_there_is_no_pass_rate():
    data = {"train": "a", "eval": "b"}
    config = load_config({"model": {"name": "m"}, "data": data, "teacher": "t"})
    found = summary([group([1], [completion([5], None)])], config)
    assert set(found) == {"eval/prompts", "eval/completions", "eval/length"}


def pass_rate(reward, scores, pass_on=None, **fields):
    scored = dataclasses.replace(
        completion([5], reward), scores=scores, first_reward="math", **fields
    )
    settings = config_of(samples=1, pass_on=pass_on)
    return summary([group([1], [scored])], settings)["eval/pass@1"]


@pytest.mark.parametrize(
    ("reward", "scores", "pass_on", "rate"),
    [
        (1, {"format": 1, "math": 0}, None, 0),
        (1, {"format": 1}, None, 0),
        (0.5, {"format": 0, "math": 1}, None, 1),
        (1, {"format": 1, "math": 0}, "format", 1),
        (1, {"format": 0.5, "math": 0.5}, "total", 1),
    ],
)
def test_the_first_rewards_own_score_passes_unless_another_is_named(reward, scores, pass_on, rate):
    assert pass_rate(reward, scores, pass_on) == rate


@pytest.mark.parametrize("pass_on", [None, "total"])
def test_a_vetoed_completion_has_not_passed(pass_on):
    assert pass_rate(9, {"math": 1}, pass_on, is_vetoed=True) == 0


def test_each_environment_and_data_source_is_scored_by_its_own_settings():
    data = {"train": "a", "eval": "b"}
    environments = [
        {"name": "easy", "eval": {"samples": 2, "pass_reward": 0.5}},
        {"name": "hard", "eval": {"samples": 4}},
    ]
    sections = {"model": {"name": "m"}, "data": data, "reward": "math"}
    groups = [
        Group(
            Prompt(0, 0, np.int32([1]), {"data_source": source}, environment=name),
            [completion([5], reward) for reward in rewards],
        )
        for name, source, rewards in [
            ("easy", "openai/gsm8k", [0.5, 0.5]),
            ("hard", "openai/gsm8k", [1, 0.5, 0.5, 0]),
            ("hard", "two\nlines", [0, 0, 0, 0]),
        ]
    ]
    found = summary(groups, load_config(sections | {"environments": environments}))
    assert (found["eval/env/easy/pass@2"], found["eval/env/hard/pass@4"]) == (1, 0.5)
    assert (found["eval/env/hard/reward"], found["eval/reward"]) == (0.25, 0.3)
    assert found["eval/pass@2"] == 0.5 and "eval/pass@4" not in found
    assert found["eval/source/openai/gsm8k/pass@1"] == 0.625
    assert not [name for name in found if "lines" in name]
