"""Decides which environment each prompt comes from. No I/O, no clock."""

import random
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from paceline.config import Config
from paceline.config.environments import DEFAULT_ENVIRONMENT, environment_seed
from trainer_svc.rollouts.ledger import Ledger, Outcome


class Mix:
    """Draws from the ledger of the environment that is furthest behind its weight.

    A prompt counts while it is in flight, and once it is trained. So a slow environment keeps its
    share, and a prompt that comes to nothing is replaced by one of its own environment.
    """

    def __init__(
        self,
        ledgers: dict[str, Ledger],
        weights: dict[str, float],
        seed: int = 0,
        trained: Mapping[str, int] | None = None,
    ) -> None:
        self.ledgers, self._weights, self._trained = ledgers, weights, Counter(trained or {})
        self._offsets = {
            name: random.Random(environment_seed(seed, name)).random() for name in ledgers
        }

    @classmethod
    def of(
        cls,
        config: Config,
        rows: Mapping[str, int],
        submitted: Mapping[str, int],
        state: dict[str, Any] | None = None,
    ) -> Self:
        """Returns the mix of a run with these counts of rows, from a checkpoint's `state`."""
        state, seed, ledgers = state or {}, config.run.seed, {}
        own_states = state.get("environments", {DEFAULT_ENVIRONMENT: state})
        for name, view in config.by_environment().items():
            order = rows[name], environment_seed(seed, name), view.data.shuffle
            solved_at = view.data.drop_solved_at
            ledgers[name] = Ledger(*order, own_states.get(name), submitted[name], solved_at)
        # New weights hold from now on, without making up for the past.
        trained = state["trained"] if state.get("weights") == config.weights else None
        return cls(ledgers, config.weights, seed, trained)

    @property
    def waiting(self) -> int:
        """The number of submitted prompts that are yet to be drawn."""
        return sum(ledger.waiting for ledger in self.ledgers.values())

    @property
    def outcomes(self) -> Counter[str]:
        return sum((ledger.outcomes for ledger in self.ledgers.values()), Counter())

    def draw(self) -> tuple[str, int, int]:
        """Returns the next (environment, epoch, row). Submitted prompts go first."""

        def urgency(name: str) -> tuple[bool, float]:
            ledger = self.ledgers[name]
            count = self._trained[name] + ledger.in_flight + self._offsets[name]
            return not ledger.waiting, count / self._weights[name]

        name = min(self.ledgers, key=urgency)
        return name, *self.ledgers[name].draw()

    def settle(
        self, name: str, epoch: int, row: int, outcome: Outcome, reward: float | None = None
    ) -> None:
        ledger = self.ledgers[name]
        ledger.settle(epoch, row, outcome, reward)
        self._trained[name] += outcome == "trained" and row < ledger.rows

    def state(self) -> dict[str, Any]:
        states = {name: ledger.state() for name, ledger in self.ledgers.items()}
        several = {"environments": states, "weights": self._weights, "trained": dict(self._trained)}
        return states.get(DEFAULT_ENVIRONMENT, several)
