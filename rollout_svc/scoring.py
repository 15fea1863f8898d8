"""Runs the reward in processes of its own, so that one which hangs or crashes can be killed."""

import asyncio
import json
import subprocess
import sys
from typing import Any

from paceline import wire
from paceline.config import schema
from paceline.data import Row
from paceline.errors import PacelineError
from paceline.processes import kill_tree, tied_to_this_process

_START_SECONDS = 300


class RewardError(PacelineError):
    """The reward raised, crashed or ran out of time on one group."""


class _Worker:
    def __init__(self, spec: str) -> None:
        command = [sys.executable, "-P", "-m", "rollout_svc.reward_worker", spec]
        # Not asyncio's subprocesses: uvloop forks for them, which a process with threads must not.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **tied_to_this_process()
        )

    async def ask(self, question: dict[str, Any] | None) -> dict[str, Any]:
        return await asyncio.to_thread(self._ask, question)

    def kill(self) -> None:
        kill_tree(self._process.pid)
        self._process.wait()

    def _ask(self, question: dict[str, Any] | None) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        try:
            if question:
                self._process.stdin.write(json.dumps(question).encode() + b"\n")
                self._process.stdin.flush()
            return json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            raise RewardError("the reward's process died") from None


class Scorer:
    def __init__(self, spec: str, sha256: str, settings: schema.Scoring) -> None:
        self._spec, self._sha256, self._timeout = spec, sha256, settings.timeout
        self._room = asyncio.Semaphore(settings.workers)
        self._idle: list[_Worker] = []

    async def start(self) -> None:
        """Fails unless this machine has the same reward as the trainer."""
        self._idle.append(await self._spawn())

    async def score(self, row: Row, texts: list[str], ids: list[list[int]]) -> list[float | None]:
        async with self._room:
            worker = self._idle.pop() if self._idle else await self._spawn()
            try:
                async with asyncio.timeout(self._timeout):
                    reply = await worker.ask({"row": row, "texts": texts, "ids": ids})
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
        worker = _Worker(self._spec)
        try:
            async with wire.deadline(_START_SECONDS, "import of the reward"):
                hello = await worker.ask(None)
            if "error" in hello:
                raise RewardError(hello["error"])
            if hello["sha256"] != self._sha256:
                raise RewardError(f"the reward {self._spec} here differs from the trainer's")
        except BaseException:
            worker.kill()
            raise
        return worker
