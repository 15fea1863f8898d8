"""Defines `Environment`, which turns one row of the data into a group of scored completions.

The trainer reads its limits, to build a request and to validate the answer. A replica awaits its
`run_group`. The user's code runs only in the replica's worker processes, which can be killed.

To add a kind, subclass `Environment` in a file of this folder, list it in `registry.py`, and give
it a section of the config. tests/rollout_svc/envs/test_contract.py then checks it.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from paceline.config import Config
from paceline.data import Row
from paceline.plugins.kept_code import Code
from paceline.rewards.errors import RewardError
from paceline.types import Completion

GroupResult = tuple[list[Completion], RewardError | None]
"""A group's completions, and the error that left some of them unscored."""
CallWorker = Callable[..., Awaitable[Any]]
"""Calls `UserCode` in a worker: arguments are pickled, and the result is JSON or a RewardError."""


class UserCode(Protocol):
    """The user's imported functions, with the data columns that they need or must not meet."""

    code: list[Code]
    sha256: str
    required_columns: Collection[str] = ()
    ambiguous_columns: Collection[str] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns the result, or a coroutine for it, which the worker awaits beside other calls."""


class Episode(Protocol):
    """One conversation with the policy, through an OpenAI base URL of its own."""

    url: str
    has_hit_a_limit: bool

    def completion(self) -> Completion | None:
        """Returns all that was sampled, unscored, or None if the model was never called."""


class Policy(Protocol):
    """Samples one group from the model, with the seeds and settings of the trainer's request."""

    min_version: int

    def begins_in_thinking(self) -> bool:
        """Returns whether the prompt ends with an opening thinking tag."""

    async def sample(self) -> list[Completion]:
        """Returns an unscored completion of the request's prompt for each seed."""

    def episodes(self, max_turns: int) -> AbstractAsyncContextManager[Sequence[Episode]]:
        """Serves an episode for each seed, until the block ends."""


class Environment(Protocol):
    """One kind of task. Constructing it imports no user code."""

    name: str
    """This names the user's code. It is empty if the config chooses another kind."""
    workers: int
    """With 0, there is no user code to run."""
    timeout: float
    """A worker is killed if one call takes more seconds than this."""
    max_turns: int = 0
    """A completion has from one to this many turns. With 0, it has none."""
    uses_prompt: bool = True
    """If False, the prompt's tokens are not sent, and take no room from a completion."""
    completes_every_seed: bool = True

    def __init__(self, config: Config) -> None: ...

    def load(self) -> UserCode:
        """Imports and checks the user's code."""

    async def run_group(self, row: Row, policy: Policy, call_worker: CallWorker) -> GroupResult:
        """Samples and scores one group."""
