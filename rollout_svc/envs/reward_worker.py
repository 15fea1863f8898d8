"""A reward process, which reads numbered pickles and answers each with a numbered JSON line.

The reward runs on its main thread. If it has to wait for something, a first reply says so, and the
process takes other requests meanwhile.
"""

import asyncio
import contextlib
import inspect
import json
import os
import pickle
import resource
import signal
import time
import traceback
from collections.abc import Awaitable
from typing import Any

from paceline.config import Config
from paceline.envs.base import UserCode
from paceline.envs.registry import environment_of
from paceline.errors import describe
from paceline.plugins.forks import forks_end_here
from paceline.plugins.kept_code import KEPT
from paceline.processes import die_with_parent
from paceline.rewards.errors import FatalRewardError

_LOOP_TURNS = 16  # A group that waits for nothing is scored in fewer turns of the event loop.


class _Pipes:
    """The link to the replica. A process that the reward forks has none."""

    def __init__(self) -> None:
        # The pipes move aside, so that a reward may print, or read its input, without harm.
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
        self._null = os.open(os.devnull, os.O_RDWR)
        os.dup2(self._null, 0)
        os.dup2(2, 1)
        os.register_at_fork(after_in_child=self._disconnect)

    def fileno(self) -> int:
        return self._requests.fileno()

    def read(self) -> Any:
        """Returns the next number with its request, or None once the replica has gone."""
        return pickle.load(self._requests) if self._requests.peek() else None

    def reply(self, number: int, message: dict[str, Any]) -> None:
        print(json.dumps(message | {"number": number}), file=self._replies, flush=True)

    def _disconnect(self) -> None:
        for pipe in self._requests, self._replies:
            os.dup2(self._null, pipe.fileno(), inheritable=False)


class _Server:
    """Calls the user's code outside the event loop, and awaits what that returns inside it."""

    def __init__(self, pipes: _Pipes, user_code: UserCode) -> None:
        self._pipes, self._user_code = pipes, user_code
        self._loop = asyncio.new_event_loop()  # One for all calls: async clients bind to theirs.
        self._tasks: set[asyncio.Task[None]] = set()

    def run(self) -> None:
        while request := self._next_request():
            number, args = request
            began = time.monotonic()
            try:
                with forks_end_here():
                    result = self._user_code(*args)
            except BaseException as error:
                self._pipes.reply(number, _failure(error))
                continue
            if inspect.isawaitable(result):
                self._tasks.add(task := self._loop.create_task(self._answer(number, result, began)))
                task.add_done_callback(self._tasks.discard)
            else:
                self._pipes.reply(number, {"result": result})

    def _next_request(self) -> Any:
        """Runs the event loop until a request comes."""
        readable = asyncio.Event()
        self._loop.add_reader(self._pipes, readable.set)
        waiting = self._loop.create_task(readable.wait())
        while not waiting.done():
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # Its task keeps it too.
                self._loop.run_until_complete(waiting)
        self._loop.remove_reader(self._pipes)
        return self._pipes.read()

    async def _answer(self, number: int, result: Awaitable[Any], began: float) -> None:
        work = asyncio.ensure_future(result)
        for _ in range(_LOOP_TURNS):
            await asyncio.sleep(0)
        # The loop now gets as long as this call blocked it, or plain rewards could starve it.
        if not (await asyncio.wait([work], timeout=time.monotonic() - began))[0]:
            self._pipes.reply(number, {"is_waiting": True})
        try:
            self._pipes.reply(number, {"result": await work})
        except BaseException as error:
            self._pipes.reply(number, _failure(error))


def main() -> None:
    """The first request is the config. It may hold secrets, so it is not on the command line."""
    die_with_parent()
    _ignore_sigterm()
    _allow_many_connections()
    pipes = _Pipes()
    number, (settings, kept) = pipes.read()
    try:
        KEPT.inherit(kept)
        user_code = environment_of(Config.model_validate(settings)).load()
    except Exception as error:
        pipes.reply(number, {"error": describe(error)})
        return
    pipes.reply(number, {"sha256": user_code.sha256, "code": user_code.code})
    _Server(pipes, user_code).run()


def _failure(error: BaseException) -> dict[str, Any]:
    if isinstance(error, FatalRewardError):
        return {"error": str(error), "is_fatal": True}
    # SystemExit and its like tear through an event loop, and leave its tasks half done.
    is_spent = not isinstance(error, Exception)
    return {"error": "".join(traceback.format_exception(error))[-8000:], "is_spent": is_spent}


def _allow_many_connections() -> None:
    """Lifts the usual limit of 1,024 open files, as every waiting completion may hold a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _ignore_sigterm() -> None:
    """Ignores SIGTERM, as Slurm signals every process and a draining replica needs its scores."""

    def ignore(*_: Any) -> None:
        pass

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is ignore:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    # Unlike SIG_IGN, a handler is not inherited by the programs that a reward starts.
    signal.signal(signal.SIGTERM, ignore)
    os.register_at_fork(after_in_child=restore)  # Or `Process.terminate` would do nothing.


if __name__ == "__main__":
    main()
