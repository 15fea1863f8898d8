"""Rewards in their own processes."""

import asyncio

import psutil
import pytest

from paceline.envs.agent import EpisodeResult
from paceline.envs.registry import environment_of
from paceline.rewards.errors import FatalRewardError, RewardError
from paceline.rewards.function import SampledGroup
from paceline.rewards.weighted import WeightedReward
from rollout_svc.envs.reward_pool import RewardPool
from tests.support.groups import settings

OBEDIENT = """
import asyncio, ctypes, multiprocessing, os, signal, subprocess, sys, time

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
    if order == "exit":
        sys.exit(3)
    if order == "crash and leave a child":
        if not ctypes.PyDLL(None).fork():  # Python's hooks do not see this fork.
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGKILL)
    if order == "terminate a child":
        context = multiprocessing.get_context("fork")
        began = context.Event()
        child = context.Process(target=lambda: (began.set(), time.sleep(600)))
        child.start()
        began.wait()
        child.terminate()
        child.join()
    return [1]

def forks(completions):
    ending, number = completions[0].split()
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return [int(number) + status / 10]
    if ending == "raise":
        raise ValueError("in the child")
    if ending == "exit":
        sys.exit(3)
    return [-1]

async def forks_later(completions):
    await asyncio.sleep(0)
    return forks(completions)

everyone, released = asyncio.Barrier(12), asyncio.Event()

async def waits(completions):
    (order,) = completions
    if order == "meet":
        await everyone.wait()
    if order == "hang":
        await asyncio.sleep(600)
    if order == "hold":
        await released.wait()
    if order == "release":
        released.set()
    if order == "exit":
        released.set()
        sys.exit(3)
    return [os.getpid()]

async def counts(completions, running=[]):
    running.append(None)
    await asyncio.sleep(0.1)
    count = len(running)
    running.pop()
    return [count]

async def agent(row, url):
    await asyncio.sleep(0)
    return sys.exit() if url == "quit" else forks([url])[0]
"""


@pytest.fixture
def reward_pool(tmp_path):
    (tmp_path / "r.py").write_text(OBEDIENT)
    config = settings(reward=f"{tmp_path}/r.py:obey", scoring={"timeout": 3, "workers": 3})
    reward_pool = RewardPool(config, WeightedReward(config).sha256)
    yield reward_pool
    reward_pool.close()


async def score(reward_pool, order, **row):
    ((reward, *_),) = await reward_pool.call(SampledGroup({"prompt": "", **row}, [order], [[1]]))
    return reward


async def run_episodes(reward_pool, urls):
    return [EpisodeResult(*fields) for fields in await reward_pool.call({}, urls)]


async def test_a_reward_may_time_itself_out_by_alarm(reward_pool):
    assert await score(reward_pool, "alarm") == 0.35


async def test_a_reward_that_never_returns_is_killed_with_its_children(reward_pool, tmp_path):
    with pytest.raises(RewardError, match="took over 3 s"):
        await score(reward_pool, "hang", pid_file=str(tmp_path / "pids"))
    assert await score(reward_pool, "fine") == 1
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


async def test_twenty_restarts_with_calls_in_flight_all_end(reward_pool):
    calls = [score(reward_pool, order) for order in ["crash", "fine", "fine"] * 20]
    results = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 200)
    assert list(map(str, results)) == ["the reward's process died", "1.0", "1.0"] * 20


async def test_a_reward_that_differs_from_the_trainers_is_refused(reward_pool, tmp_path):
    (tmp_path / "r.py").write_text(OBEDIENT + "# edited")
    with pytest.raises(RewardError, match="differs from the trainer's"):
        await reward_pool.start()


@pytest.fixture
def scorer_of(tmp_path):
    (tmp_path / "r.py").write_text(OBEDIENT)
    scorers = []

    def scorer_of(**sections):
        config = settings(**sections)
        scorers.append(RewardPool(config, environment_of(config).load().sha256))
        return scorers[-1]

    yield scorer_of
    for reward_pool in scorers:
        reward_pool.close()


async def test_one_process_awaits_many_groups_and_a_bad_one_fails_alone(scorer_of, tmp_path):
    reward_pool = scorer_of(reward=f"{tmp_path}/r.py:waits", scoring={"workers": 1})
    (pid,) = set(await asyncio.gather(*(score(reward_pool, "meet") for _ in range(12))))

    hung = asyncio.create_task(score(reward_pool, "hang"))
    held = asyncio.create_task(score(reward_pool, "hold"))
    await asyncio.sleep(0)
    assert await score(reward_pool, "fine") == pid
    with pytest.raises(RewardError, match="SystemExit: 3"):
        await score(reward_pool, "exit")
    assert await held == pid and psutil.pid_exists(int(pid))
    hung.cancel()
    await asyncio.wait([hung])
    assert not psutil.pid_exists(int(pid))


async def test_the_groups_in_flight_can_be_limited(scorer_of, tmp_path):
    reward_pool = scorer_of(
        reward=f"{tmp_path}/r.py:counts", scoring={"workers": 1, "concurrency": 2}
    )
    assert max(await asyncio.gather(*(score(reward_pool, "") for _ in range(6)))) <= 2


FORKS = {"raise 1": 1.1, "return 2": 2, "exit 3": 3.3, "return 4": 4}


@pytest.mark.parametrize("name", ["forks", "forks_later"])
async def test_a_rewards_forked_child_never_answers(scorer_of, tmp_path, name):
    reward_pool = scorer_of(reward=f"{tmp_path}/r.py:{name}")
    assert {order: await score(reward_pool, order) for order in FORKS} == FORKS


async def test_an_agents_forked_child_never_answers(scorer_of, tmp_path):
    reward_pool = scorer_of(reward=[], agent={"name": f"{tmp_path}/r.py:agent"})
    for _ in range(2):
        results = await run_episodes(reward_pool, list(FORKS))
        assert [result.reward for result in results] == list(FORKS.values())


async def test_an_episode_that_exits_fails_alone(scorer_of, tmp_path):
    reward_pool = scorer_of(reward=[], agent={"name": f"{tmp_path}/r.py:agent"})
    failed, other = await run_episodes(reward_pool, ["quit", "return 2"])
    assert "SystemExit" in failed.error and other.reward == 2


async def test_a_reward_that_exits_fails_its_own_group_with_a_traceback(reward_pool):
    with pytest.raises(RewardError, match=r"(?s)in obey.*SystemExit: 3"):
        await score(reward_pool, "exit")
    assert await score(reward_pool, "fine") == 1


async def test_a_death_is_noticed_though_a_child_holds_the_pipes(reward_pool):
    with pytest.raises(RewardError, match="process died"):
        await score(reward_pool, "crash and leave a child")


async def test_a_reward_can_terminate_its_forked_child(reward_pool):
    assert await score(reward_pool, "terminate a child") == 1


async def test_a_reward_written_for_chats_fails_fatally(scorer_of, tmp_path):
    (tmp_path / "c.py").write_text("f = lambda completions: [len(completions[0][0]['content'])]")
    with pytest.raises(FatalRewardError, match=r"set scoring\.completions=chat"):
        await score(scorer_of(reward=f"{tmp_path}/c.py:f"), "text")
