"""The run's reward: a weighted sum of functions."""

import asyncio
import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Collection, Coroutine
from typing import Any, NamedTuple

from paceline.config import Config
from paceline.errors import PacelineError, describe
from paceline.rewards.function import BUILT_IN, RewardFunction, SampledGroup, metric_names
from paceline.rewards.outcome import Outcome, Scores
from paceline.rewards.shapes import ShapeError, suggests_other_shape
from paceline.rewards.veto import VETO, as_reward


class Score(NamedTuple):
    """What the reward functions made of one completion."""

    reward: float | None
    """The reward is finite, a veto, or None."""
    scores: dict[str, float]
    """These are the finite values that went into the reward, or were logged with it."""
    extra: dict[str, str]
    """This is the text that was logged with it."""


class WeightedReward:
    """Scores a group with every reward function, and adds up their weighted scores."""

    def __init__(self, config: Config) -> None:
        """Imports every function and checks its signature."""
        rewards, self._shape = config.reward, config.scoring.completions
        # Under `auto`, a chat is passed as the row has it, as in TRL.
        system_prompt = config.data.system_prompt if self._shape == "chat" else None
        named = dict(zip(metric_names(rewards), rewards, strict=True))
        self._functions = {name: RewardFunction(r, system_prompt) for name, r in named.items()}
        for name, reward in named.items():
            seconds: Any = reward.args.get("timeout", 0) if reward.name in BUILT_IN else 0
            if float(seconds) >= config.scoring.timeout:
                raise PacelineError(f"reward: the timeout of {name} must be below scoring.timeout")
        self._weights = {name: reward.weight for name, reward in named.items() if reward.weight}
        functions = self._functions.values()
        self.required_columns: Collection[str] = [c for f in functions for c in f.required_columns]
        self.ambiguous_columns: Collection[str] = {c for f in functions for c in f.ambiguous_names}
        self._known_to_work: set[tuple[str, bool]] = set()
        """Each function's name with whether its input was a chat, once such a call has returned."""
        self.code = [function.code for function in functions]
        self.sha256 = hashlib.sha256("".join(c.sha256 for c in self.code).encode()).hexdigest()

    def __call__(self, group: SampledGroup) -> Coroutine[Any, Any, list[Score]]:
        """Runs the plain functions now, and returns a coroutine that awaits the async ones."""
        is_chat_row = not isinstance(group.row["prompt"], str)
        is_chat = is_chat_row if self._shape == "auto" else self._shape == "chat"
        started: list[Coroutine[Any, Any, Outcome]] = []
        for name, function in self._functions.items():
            try:
                started.append(function.start(group, is_chat))
            except Exception as error:
                for coroutine in started:
                    coroutine.close()
                # Checking a plain function awaits nothing, and must stay outside an event loop.
                with contextlib.suppress(StopIteration):
                    self._check_shape(error, name, group, is_chat).send(None)
                raise
        return self._finish(started, group, is_chat)

    async def _finish(
        self, started: list[Coroutine[Any, Any, Outcome]], group: SampledGroup, is_chat: bool
    ) -> list[Score]:
        # All are awaited, so that none outlives its group.
        outcomes = await asyncio.gather(*started, return_exceptions=True)
        columns: Scores = {}
        texts: dict[str, list[str | None]] = {}
        for name, outcome in zip(self._functions, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                await self._check_shape(outcome, name, group, is_chat)
                raise outcome
            self._known_to_work.add((name, is_chat))
            columns |= {name + suffix: values for suffix, values in outcome.scores.items()}
            texts |= {f"{name}/{k}" if k in texts else k: v for k, v in outcome.texts.items()}
        penalties = {
            name
            for name, weight in self._weights.items()
            if any(-math.inf < weight * s < 0 for s in columns[name] if s is not None)
        }
        parts = [(_at(i, columns), _at(i, texts)) for i in range(len(group.texts))]
        return [Score(self._total(part, penalties), _finite(part), text) for part, text in parts]

    def _total(self, scores: dict[str, float], penalties: set[str]) -> float | None:
        """Returns a completion's reward. `penalties` took something from others of its group.

        A function that gave no score is left out, unless that would spare it such a penalty.
        """
        weights, usable = self._weights, _finite(scores)
        if not weights:
            return 0.0 if usable.keys() & self._functions.keys() else None
        if any(VETO in (scores[n], weights[n] * scores[n]) for n in weights if n in scores):
            return VETO
        terms = [weight * usable[name] for name, weight in weights.items() if name in usable]
        return as_reward(sum(terms)) if terms and penalties <= usable.keys() else None

    async def _check_shape(
        self, error: object, name: str, group: SampledGroup, is_chat: bool
    ) -> None:
        """Raises a ShapeError if the shape of a function's input is the cause of its error.

        Only an error that looks like that costs more calls: one to see that it was no passing
        fault, and one with the other shape.
        """
        # An empty completion fails sooner, at `completion[0]`.
        hides_cause = isinstance(error, IndexError) and not all(group.texts)
        if (
            not self._functions[name].is_verl  # verl's input is always text.
            and (name, is_chat) not in self._known_to_work
            and (hides_cause or suggests_other_shape(error, is_chat))
        ):
            group = dataclasses.replace(group, texts=[text or "  " for text in group.texts])
            again = await self._error_of(name, group, is_chat)
            if again is None:
                self._known_to_work.add((name, is_chat))
            elif (
                suggests_other_shape(again, is_chat)
                and await self._error_of(name, group, not is_chat) is None
            ):
                raise ShapeError(name, is_chat, describe(again))

    async def _error_of(self, name: str, group: SampledGroup, is_chat: bool) -> Exception | None:
        try:
            await self._functions[name].start(group, is_chat)
        except Exception as error:
            return error
        return None


def _finite(scores: dict[str, float]) -> dict[str, float]:
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def _at(index: int, columns: dict[str, list[Any]]) -> dict[str, Any]:
    return {name: values[index] for name, values in columns.items() if values[index] is not None}
