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
from paceline.envs.registry import environment_of
from paceline.net import rpc
from paceline.net.auth import WITHOUT_SECRETS
from paceline.plugins.kept_code import Code
from paceline.processes import kill_tree, tied_to_this_process
from paceline.rewards.errors import FatalRewardError, RewardError

_START_SECONDS = 300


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
        self.environment = environment_of(config)
        self._slots = asyncio.Semaphore(self.environment.workers)
        self._idle: list[_Worker] = []

    async def start(self) -> None:
        """Fails unless this machine has the same reward as the trainer."""
        self._idle.append(await self._spawn())

    async def call(self, *args: Any) -> Any:
        """Returns what the environment's user code returns for these arguments, in a worker."""
        timeout = self.environment.timeout
        async with self._slots:
            worker = await self._free_worker()
            try:
                async with asyncio.timeout(timeout):
                    reply = await worker.call(args)
            except BaseException as error:
                worker.kill()
                if isinstance(error, TimeoutError):
                    raise RewardError(f"the reward took over {timeout:g} s") from None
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
                name = self.environment.name
                raise RewardError(f"the code of the reward here differs from the trainer's: {name}")
        except BaseException:
            worker.kill()
            raise
        self._kept = self._kept or [Code.from_json(fields) for fields in hello["code"]]
        return worker
