import itertools

import pytest

from paceline.config import schema
from tests.support.groups import completion, group
from trainer_svc.evaluation import pass_at, summary


@pytest.mark.parametrize("passed", range(7))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_pass(passed):
    for k in range(1, 7):
        subsets = [min(subset) < passed for subset in itertools.combinations(range(6), k)]
        assert pass_at(k, 6, passed) == pytest.approx(sum(subsets) / len(subsets))


def test_an_unscored_completion_is_out_of_the_mean_and_has_not_passed():
    rewards = [[1.0, 0.35, None], [0.0, 0.35, 0.35]]
    groups = [group([1], [completion([5], reward) for reward in row]) for row in rewards]
    found = summary(groups, schema.Eval(samples=3))
    assert (found["eval/reward"], found["eval/completions"]) == (pytest.approx(0.41), 5)
    assert [found[f"eval/pass@{k}"] for k in (1, 2, 3)] == pytest.approx([1 / 6, 1 / 3, 1 / 2])
    assert summary(groups, schema.Eval(samples=3, pass_reward=0.3))["eval/pass@3"] == 1
