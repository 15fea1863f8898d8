"""Rewards in their own processes."""

import asyncio

import psutil
import pytest

from paceline.rewards.weighted import WeightedReward
from rollout_svc.scoring import RewardError, Scorer
from tests.support.groups import settings

OBEDIENT = """
import os, signal, subprocess, sys, time

def obey(completions, pid_file=None):
    (order,) = completions
    print("a reward may print")
    if order == "hang":
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open(pid_file[0], "w") as file:
            file.write(f"{os.getpid()} {child.pid}")
        time.sleep(600)
    if order == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if order == "alarm":
        def ring(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        try:
            time.sleep(600)
        except TimeoutError:
            return [0.35]
    return [1]
"""


@pytest.fixture
def scorer(tmp_path):
    (tmp_path / "r.py").write_text(OBEDIENT)
    config = settings(reward=f"{tmp_path}/r.py:obey", scoring={"timeout": 3, "workers": 3})
    scorer = Scorer(config, WeightedReward(config.reward).sha256)
    yield scorer
    scorer.close()


async def score(scorer, order, **row):
    ((reward, _),) = await scorer.score({"prompt": "", **row}, [order], [[1]], 0)
    return reward


async def test_a_reward_may_time_itself_out_by_alarm(scorer):
    assert await score(scorer, "alarm") == 0.35


async def test_a_reward_that_never_returns_is_killed_with_its_children(scorer, tmp_path):
    with pytest.raises(RewardError, match="took over 3 s"):
        await score(scorer, "hang", pid_file=str(tmp_path / "pids"))
    assert await score(scorer, "fine") == 1
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


async def test_twenty_restarts_with_calls_in_flight_all_end(scorer):
    calls = [score(scorer, order) for order in ["crash", "fine", "fine"] * 20]
    results = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 200)
    assert list(map(str, results)) == ["the reward's process died", "1.0", "1.0"] * 20


async def test_a_reward_that_differs_from_the_trainers_is_refused(scorer, tmp_path):
    (tmp_path / "r.py").write_text(OBEDIENT + "# edited")
    with pytest.raises(RewardError, match="differs from the trainer's"):
        await scorer.start()
