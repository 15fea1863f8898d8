"""Retrying a reward, with attempts that fail on demand and delays that are short."""

import asyncio
import dataclasses
from collections import Counter

import pytest

from paceline.errors import PacelineError
from tests.support.groups import completion, group
from trainer_svc.rollouts import reward_outage
from trainer_svc.rollouts.reward_outage import MAX_UNSCORED_IN_A_ROW, RewardRetrier


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    monkeypatch.setattr(reward_outage, "FIRST_DELAY_SECONDS", 0.001)
    monkeypatch.setattr(reward_outage, "UNPROVEN_PATIENCE_SECONDS", 0.02)


class Judge:
    def __init__(self, patience=60):
        self.retrier, self.calls = RewardRetrier(patience), Counter()
        self.failures_to_come, self.poisoned = 0, set()

    async def attempt(self, row):
        await asyncio.sleep(0)
        self.calls[row] += 1
        self.failures_to_come -= 1
        if self.failures_to_come < 0 and row not in self.poisoned:
            return group([1], [completion([5], 1.0)], row)
        unscored = group([1], [completion([5], None)], row)
        return dataclasses.replace(unscored, reward_error="Traceback\nOSError: 503")

    async def rewards(self, *rows):
        scoring = (self.retrier.scored(lambda row=row: self.attempt(row)) for row in rows)
        return [found.rewards for found in await asyncio.gather(*scoring)]


@pytest.mark.parametrize(("groups", "failures"), [(1, 1), (1, 5), (20, 20), (20, 25)])
async def test_every_group_of_an_outage_is_scored_once_it_ends(groups, failures):
    judge = Judge()
    await judge.rewards(100)
    judge.failures_to_come = failures
    assert await judge.rewards(*range(groups)) == [[1.0]] * groups


async def test_a_waiter_that_is_cancelled_takes_no_other_along_and_the_last_ends_the_probe():
    judge = Judge()
    await judge.rewards(100)
    judge.failures_to_come = 10**6
    first, second = (asyncio.create_task(judge.rewards(row)) for row in (0, 1))
    while judge.calls[100] < 3:
        await asyncio.sleep(0)
    probe = judge.retrier._probe
    first.cancel()
    while judge.calls[100] < 5:
        assert not second.done()
        await asyncio.sleep(0)
    second.cancel()
    await asyncio.wait([first, second, probe], timeout=60)
    assert probe.cancelled()


async def test_only_one_prompt_probes_a_reward_that_is_down():
    judge = Judge()
    await judge.rewards(100)
    judge.failures_to_come = 10 + 5
    await judge.rewards(*range(10))
    assert judge.calls == dict.fromkeys(range(10), 2) | {100: 1 + 6}


async def test_a_short_outage_at_the_start_loses_no_group(monkeypatch):
    monkeypatch.setattr(reward_outage, "UNPROVEN_PATIENCE_SECONDS", 60)
    judge = Judge()
    judge.failures_to_come = 12
    assert await judge.rewards(*range(10)) == [[1.0]] * 10


async def test_a_prompt_that_alone_fails_is_retried_once_and_not_waited_for():
    judge = Judge(patience=10_000)
    judge.poisoned = {1}
    await judge.rewards(0)
    assert await judge.rewards(1) == [[]]
    assert judge.calls[1] == 2


async def test_a_group_that_was_retried_still_counts_as_an_error():
    judge = Judge()
    judge.failures_to_come = 1
    found = await judge.retrier.scored(lambda: judge.attempt(0))
    assert found.rewards == [1.0] and "503" in found.reward_error


async def test_prompts_that_fail_together_are_retried_a_bounded_number_of_times():
    judge = Judge(patience=10_000)
    judge.poisoned = {1, 2}
    await judge.rewards(0)
    assert await judge.rewards(1, 2) == [[], []]


async def test_an_outage_that_outlasts_the_patience_ends_the_run_with_the_error():
    judge = Judge(patience=0.02)
    await judge.rewards(0)
    judge.failures_to_come = 1 << 30
    with pytest.raises(PacelineError, match=r"has failed for 0.02 s:\nTraceback\nOSError: 503"):
        await judge.rewards(1, 2)


async def test_a_reward_that_never_worked_does_not_get_the_whole_patience():
    judge = Judge(patience=10_000)
    judge.failures_to_come = 1 << 30
    with pytest.raises(PacelineError, match="8 groups in a row"):
        await judge.rewards(*range(MAX_UNSCORED_IN_A_ROW))


async def test_a_reward_that_scores_only_the_probe_still_ends_the_run():
    judge = Judge()
    await judge.rewards(100)
    judge.poisoned = set(range(MAX_UNSCORED_IN_A_ROW))
    with pytest.raises(PacelineError, match="8 groups in a row"):
        await judge.rewards(*judge.poisoned)
