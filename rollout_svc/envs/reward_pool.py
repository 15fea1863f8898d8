"""Runs the reward in processes of its own, so that one which hangs or crashes can be killed."""

import asyncio
import concurrent.futures
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from paceline.config import Config
from paceline.data import Row
from paceline.errors import PacelineError
from paceline.net import rpc
from paceline.net.auth import WITHOUT_SECRETS
from paceline.plugins.kept_code import Code
from paceline.processes import kill_tree, tied_to_this_process
from paceline.rewards.agent import EpisodeResult
from paceline.rewards.function import Sampled, metric_names
from paceline.rewards.weighted import Score

_START_SECONDS = 300
_GRACE_SECONDS = 10


class RewardError(PacelineError):
    """The reward raised, crashed or ran out of time on one group."""


class FatalRewardError(RewardError):
    """The run's settings make the reward fail, so it would fail on every group."""


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "rollout_svc.envs.reward_worker"]
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "reward")
        # An agent's calls to its replica must not go through a proxy.
        direct = f"{os.getenv('no_proxy') or os.getenv('NO_PROXY') or 'localhost'},127.0.0.1"
        tie = tied_to_this_process({"no_proxy": direct, "NO_PROXY": direct} | WITHOUT_SECRETS)
        # Not asyncio's subprocesses: uvloop forks for them, which a process with threads must not.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **tie
        )
        self._request_number = 0
        threading.Thread(target=self._kill_orphans, name="reward-exit", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    async def call(self, request: Any) -> dict[str, Any]:
        # Each worker has its own thread, as many wait at once, and for minutes.
        return await asyncio.wrap_future(self._thread.submit(self._call, request))

    def kill(self) -> None:
        if self.is_alive:
            kill_tree(self._process.pid)
        self._process.wait()
        self._thread.shutdown(wait=False)

    def _kill_orphans(self) -> None:
        """Kills what the process leaves behind, which could hold its pipes open."""
        self._process.wait()
        kill_tree(self._process.pid)

    def _call(self, request: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        self._request_number += 1
        try:
            # This is a pickle, as JSON takes seven times as long.
            self._process.stdin.write(pickle.dumps((self._request_number, request)))
            self._process.stdin.flush()
            reply = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            raise RewardError("the reward's process died") from None
        if not isinstance(reply, dict) or reply.get("number") != self._request_number:
            raise RewardError("the reward's process sent a reply to another request")
        return reply


class RewardPool:
    """Keeps reward processes, starts them on demand, and replaces those that fail."""

    def __init__(self, config: Config, sha256: str, kept: Sequence[Code] = ()) -> None:
        """Every worker runs the `kept` code, or without that the code that the first one read."""
        self._config, self._sha256, self._kept = config, sha256, list(kept)
        self.first_reward = next(iter(metric_names(config.reward)), "")
        self.agent = agent = config.agent
        # An agent's process ends its episodes at their deadline, unless one of them blocks it.
        self._timeout = agent.timeout + _GRACE_SECONDS if agent.name else config.scoring.timeout
        self._slots = asyncio.Semaphore(agent.workers if agent.name else config.scoring.workers)
        self._idle: list[_Worker] = []

    async def start(self) -> None:
        """Fails unless this machine has the same reward as the trainer."""
        self._idle.append(await self._spawn())

    async def score(
        self,
        row: Row,
        texts: list[str],
        ids: list[list[int]],
        step: int,
        truncated: list[bool] | None = None,
        begins_in_thinking: bool = False,
    ) -> list[Score]:
        steps = self._config.grpo.steps
        group = Sampled(row, texts, ids, step, steps, truncated, begins_in_thinking)
        return await self._call(vars(group))

    async def run_episodes(self, row: Row, urls: list[str]) -> list[EpisodeResult]:
        """Runs the agent once for each base URL."""
        return [EpisodeResult(**fields) for fields in await self._call({"row": row, "urls": urls})]

    async def _call(self, request: dict[str, Any]) -> Any:
        async with self._slots:
            worker = await self._free_worker()
            try:
                async with asyncio.timeout(self._timeout):
                    reply = await worker.call(request)
            except BaseException as error:
                worker.kill()
                if isinstance(error, TimeoutError):
                    raise RewardError(f"the reward took over {self._timeout:g} s") from None
                raise
            if reply.get("is_spent"):
                worker.kill()
            else:
                self._idle.append(worker)
        if "error" in reply:
            raise (FatalRewardError if reply.get("is_fatal") else RewardError)(reply["error"])
        return reply["result"]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    async def _free_worker(self) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).is_alive:
                return worker
            worker.kill()
        return await self._spawn()

    async def _spawn(self) -> _Worker:
        worker = _Worker()
        try:
            async with rpc.deadline(_START_SECONDS, "import of the reward"):
                hello = await worker.call((self._config.model_dump(mode="json"), self._kept))
            if "error" in hello:
                raise RewardError(hello["error"])
            if hello["sha256"] != self._sha256:
                names = self._config.agent.name or ", ".join(r.name for r in self._config.reward)
                raise RewardError(
                    f"the code of the reward here differs from the trainer's: {names}"
                )
        except BaseException:
            worker.kill()
            raise
        self._kept = self._kept or [Code.from_json(fields) for fields in hello["code"]]
        return worker
