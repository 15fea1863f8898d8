"""Runs the reward in processes of its own, so that one which hangs or crashes can be killed."""

import asyncio
import json
import subprocess
import sys
from typing import Any

from paceline import wire
from paceline.config import Config
from paceline.data import Row
from paceline.errors import PacelineError
from paceline.processes import kill_tree, tied_to_this_process
from paceline.rewards.function import Sampled
from paceline.rewards.weighted import Score

_START_SECONDS = 300


class RewardError(PacelineError):
    """The reward raised, crashed or ran out of time on one group."""


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "rollout_svc.reward_worker"]
        # Not asyncio's subprocesses: uvloop forks for them, which a process with threads must not.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **tied_to_this_process()
        )

    async def ask(self, question: Any) -> dict[str, Any]:
        return await asyncio.to_thread(self._ask, question)

    def kill(self) -> None:
        kill_tree(self._process.pid)
        self._process.wait()

    def _ask(self, question: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps(question).encode() + b"\n")
            self._process.stdin.flush()
            return json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            raise RewardError("the reward's process died") from None


class Scorer:
    def __init__(self, config: Config, sha256: str) -> None:
        self._rewards, self._sha256, self._timeout = config.reward, sha256, config.scoring.timeout
        self._steps, self._room = config.grpo.steps, asyncio.Semaphore(config.scoring.workers)
        self._idle: list[_Worker] = []

    async def start(self) -> None:
        """Fails unless this machine has the same reward as the trainer."""
        self._idle.append(await self._spawn())

    async def score(
        self, row: Row, texts: list[str], ids: list[list[int]], step: int
    ) -> list[Score]:
        group = Sampled(row, texts, ids, step, self._steps)
        async with self._room:
            worker = self._idle.pop() if self._idle else await self._spawn()
            try:
                async with asyncio.timeout(self._timeout):
                    reply = await worker.ask(vars(group))
            except BaseException as error:
                worker.kill()
                if isinstance(error, TimeoutError):
                    raise RewardError(f"the reward took over {self._timeout:g} s") from None
                raise
            self._idle.append(worker)
        if "error" in reply:
            raise RewardError(reply["error"])
        return reply["scores"]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    async def _spawn(self) -> _Worker:
        worker = _Worker()
        try:
            async with wire.deadline(_START_SECONDS, "import of the reward"):
                hello = await worker.ask([reward.model_dump() for reward in self._rewards])
            if "error" in hello:
                raise RewardError(hello["error"])
            if hello["sha256"] != self._sha256:
                names = ", ".join(reward.name for reward in self._rewards)
                raise RewardError(
                    f"the code of the reward here differs from the trainer's: {names}"
                )
        except BaseException:
            worker.kill()
            raise
        return worker
