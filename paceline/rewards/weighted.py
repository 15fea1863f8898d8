"""The run's reward: a weighted sum of functions."""

import asyncio
import hashlib
import itertools
import math
from collections.abc import Sequence

from paceline.config import schema
from paceline.rewards.function import RewardFunction, Sampled, Scores

Score = tuple[float | None, dict[str, float]]
"""A completion's reward, and by name the values that went into it or were logged with it."""


class WeightedReward:
    def __init__(self, rewards: Sequence[schema.Reward]) -> None:
        """Imports every function and checks its signature."""
        self._functions: dict[str, RewardFunction] = {}
        for function in map(RewardFunction, rewards):
            names = (function.name + f"_{n}" * (n > 1) for n in itertools.count(1))
            self._functions[next(name for name in names if name not in self._functions)] = function
        self._weights = dict(zip(self._functions, (r.weight for r in rewards), strict=True))
        digests = "".join(function.sha256 for function in self._functions.values())
        self.sha256 = hashlib.sha256(digests.encode()).hexdigest()
        self._runner = asyncio.Runner()  # One loop for all calls: async clients bind to theirs.

    @property
    def required_columns(self) -> list[str]:
        return [name for f in self._functions.values() for name in f.required_columns]

    def __call__(self, group: Sampled) -> list[Score]:
        started = [function.start(group) for function in self._functions.values()]

        async def together() -> list[Scores]:
            return await asyncio.gather(*started)

        results = self._runner.run(together())
        columns = {
            name + suffix: values
            for name, scores in zip(self._functions, results, strict=True)
            for suffix, values in scores.items()
        }
        parts = [
            {name: value for name, values in columns.items() if (value := values[i]) is not None}
            for i in range(len(group.texts))
        ]
        return [(self._total(part), part) for part in parts]

    def _total(self, parts: dict[str, float]) -> float | None:
        """A function that gave no score is left out. With none at all there is no reward."""
        terms = [weight * parts[name] for name, weight in self._weights.items() if name in parts]
        return sum(terms) if terms and math.isfinite(sum(terms)) else None
