"""Runs the reward in processes of its own, so that one which hangs or crashes can be killed."""

import asyncio
import concurrent.futures
import contextlib
import itertools
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from paceline.config import Config
from paceline.envs.registry import environment_of
from paceline.net import rpc
from paceline.net.auth import WITHOUT_SECRETS
from paceline.plugins.kept_code import Code
from paceline.processes import kill_tree, tied_to_this_process
from paceline.rewards.errors import FatalRewardError, RewardError

_START_SECONDS = 300
_DIED = {"error": "the reward's process died", "is_spent": True}

Replies = asyncio.Queue[dict[str, Any]]


class _Worker:
    """One reward process, which may hold many requests."""

    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "rollout_svc.envs.reward_worker"]
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "reward")
        # An agent's calls to its replica must not go through a proxy.
        direct = f"{os.getenv('no_proxy') or os.getenv('NO_PROXY') or 'localhost'},127.0.0.1"
        tie = tied_to_this_process({"no_proxy": direct, "NO_PROXY": direct} | WITHOUT_SECRETS)
        # Not asyncio's subprocesses: uvloop forks for them, which a process with threads must not.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **tie
        )
        self._loop, self._numbers = asyncio.get_running_loop(), itertools.count()
        self._open: dict[int, Replies] = {}
        self.is_usable = True
        for target in self._read, self._kill_orphans:
            threading.Thread(target=target, name="reward", daemon=True).start()

    @contextlib.contextmanager
    def request(self, request: Any) -> Iterator[Replies]:
        """Sends a request, and gives its replies. Leaving by an exception retires the process."""
        number = next(self._numbers)
        # This is a pickle, as JSON takes seven times as long.
        self._writer.submit(self._write, pickle.dumps((number, request)))
        self._open[number] = replies = Replies()
        try:
            yield replies
        except BaseException:
            self.is_usable = False
            raise
        finally:
            del self._open[number]
            if not self.is_usable:
                self.retire()

    def retire(self) -> None:
        """Kills the process once no request is open, so that one bad group fails alone."""
        self.is_usable = False
        if not self._open:
            self.kill()

    def kill(self) -> None:
        self.is_usable = False
        if self._process.returncode is None:
            kill_tree(self._process.pid)
        self._process.wait()
        self._writer.shutdown(wait=False)

    def _kill_orphans(self) -> None:
        """Kills what the process leaves behind, which could hold its pipes open."""
        self._process.wait()
        kill_tree(self._process.pid)

    def _write(self, request: bytes) -> None:
        """An error here means that the process is dead, which `_read` reports."""
        assert self._process.stdin
        self._process.stdin.write(request)
        self._process.stdin.flush()

    def _read(self) -> None:
        assert self._process.stdout
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                for reply in map(json.loads, self._process.stdout):
                    self._loop.call_soon_threadsafe(self._deliver, reply["number"], reply)
            self._loop.call_soon_threadsafe(self._deliver, None, _DIED)

    def _deliver(self, number: int | None, reply: dict[str, Any]) -> None:
        """Hands a reply to its request, or with no number to every request."""
        self.is_usable &= not reply.get("is_spent")
        for own, replies in self._open.items():
            if number in (own, None):
                replies.put_nowait(reply)


class RewardPool:
    """Keeps reward processes, starts them on demand, and replaces those that fail."""

    def __init__(self, config: Config, sha256: str, kept: Sequence[Code] = ()) -> None:
        """Every worker runs the `kept` code, or without that the code that the first one read."""
        self._config, self._sha256, self._kept = config, sha256, list(kept)
        self.environment = environment_of(config)
        self._slots = asyncio.Semaphore(self.environment.workers)
        self._groups = asyncio.Semaphore(config.scoring.concurrency)
        self._idle: list[_Worker] = []
        """These can take a request, though earlier ones may still wait in them."""

    async def start(self) -> None:
        """Fails unless this machine has the same reward as the trainer."""
        if self.environment.workers:
            self._idle.append(await self._spawn())

    async def call(self, *args: Any) -> Any:
        """Returns what the environment's user code returns for these arguments, in a worker."""
        timeout = self.environment.timeout
        async with self._groups, contextlib.AsyncExitStack() as slot:
            await slot.enter_async_context(self._slots)
            worker = await self._free_worker()
            try:
                with worker.request(args) as replies:
                    async with asyncio.timeout(timeout):
                        reply = await replies.get()
                        self._idle.append(worker)
                        await slot.aclose()
                        if reply.get("is_waiting"):
                            reply = await replies.get()
            except TimeoutError:
                raise RewardError(f"the reward took over {timeout:g} s") from None
        if "error" in reply:
            raise (FatalRewardError if reply.get("is_fatal") else RewardError)(reply["error"])
        return reply["result"]

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()

    async def _free_worker(self) -> _Worker:
        while self._idle:
            if (worker := self._idle.pop()).is_usable:
                return worker
            worker.retire()
        return await self._spawn()

    async def _spawn(self) -> _Worker:
        worker = _Worker()
        try:
            with worker.request((self._config.model_dump(mode="json"), self._kept)) as replies:
                async with rpc.deadline(_START_SECONDS, "import of the reward"):
                    hello = await replies.get()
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
