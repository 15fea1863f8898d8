"""A reward process, which reads numbered pickles and answers each with a numbered JSON line.

The reward runs on its main thread.
"""

import json
import os
import pickle
import signal
import traceback
from typing import Any

from paceline.config import Config
from paceline.envs.base import UserCode
from paceline.envs.registry import environment_of
from paceline.errors import describe
from paceline.plugins.forks import forks_end_here
from paceline.plugins.kept_code import KEPT
from paceline.processes import die_with_parent
from paceline.rewards.errors import FatalRewardError


class _Pipes:
    """The link to the replica. A process that the reward forks has none."""

    def __init__(self) -> None:
        # The pipes move aside, so that a reward may print, or read its input, without harm.
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
        self._null, self._number = os.open(os.devnull, os.O_RDWR), 0
        os.dup2(self._null, 0)
        os.dup2(2, 1)
        os.register_at_fork(after_in_child=self._disconnect)

    def read(self) -> Any:
        """Returns the next request, or None once the replica has gone."""
        if not self._requests.peek():
            return None
        self._number, request = pickle.load(self._requests)
        return request

    def reply(self, message: dict[str, Any]) -> None:
        print(json.dumps(message | {"number": self._number}), file=self._replies, flush=True)

    def _disconnect(self) -> None:
        for pipe in self._requests, self._replies:
            os.dup2(self._null, pipe.fileno(), inheritable=False)


def main() -> None:
    """The first request is the config. It may hold secrets, so it is not on the command line."""
    die_with_parent()
    _ignore_sigterm()
    pipes = _Pipes()
    try:
        settings, kept = pipes.read()
        KEPT.inherit(kept)
        user_code = environment_of(Config.model_validate(settings)).load()
    except Exception as error:
        pipes.reply({"error": describe(error)})
        return
    pipes.reply({"sha256": user_code.sha256, "code": user_code.code})
    while args := pipes.read():
        pipes.reply(_answer(user_code, args))


def _answer(user_code: UserCode, args: tuple[Any, ...]) -> dict[str, Any]:
    try:
        with forks_end_here():
            return {"result": user_code(*args)}
    except FatalRewardError as error:
        return {"error": str(error), "is_fatal": True}
    except BaseException as error:
        # SystemExit and its like tear through an event loop, and leave its tasks half done.
        is_spent = not isinstance(error, Exception)
        return {"error": traceback.format_exc()[-8000:], "is_spent": is_spent}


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
