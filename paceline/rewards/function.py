"""Calls one reward function for one group, in TRL's way or in verl's."""

import asyncio
import inspect
import math
import numbers
import re
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from paceline.config import schema
from paceline.data import Row
from paceline.errors import PacelineError
from paceline.plugins import load_function

BUILT_IN = {
    "math": "paceline.rewards.math:math_reward",
    "exact": "paceline.rewards.text:exact_reward",
    "regex": "paceline.rewards.text:regex_reward",
}
_TRL = ("completions", "completion_ids", "prompts", "trainer_state", "log_metric", "log_extra")
_VERL = ("solution_str", "ground_truth", "data_source", "extra_info")

Scores = dict[str, list[float | None]]
"""By name, one value a completion. None stands for no usable value."""


@dataclass(frozen=True)
class Sampled:
    """A group, as rewards see it."""

    row: Row
    texts: list[str]
    ids: list[list[int]]
    step: int = 0
    steps: int = 0


class RewardFunction:
    def __init__(self, settings: schema.Reward) -> None:
        spec = BUILT_IN.get(settings.name, settings.name)
        spec += ":compute_score" * spec.endswith(".py")
        if ":" not in spec:
            raise PacelineError(
                f"unknown reward {spec!r}: use {', '.join(BUILT_IN)}, file.py:function "
                "or module:function"
            )
        self._function, self.sha256 = load_function(spec, "reward")
        self.name = settings.name if settings.name in BUILT_IN else spec.rpartition(":")[2]
        self._arguments: dict[str, Any] = settings.args
        try:
            self._parameters = inspect.signature(self._function).parameters
        except ValueError:
            raise PacelineError(f"reward: the signature of {self.name} cannot be read") from None
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        self._is_verl = bool({"solution_str", "solution_strs"} & self._parameters.keys())
        self._check(settings.name)

    @property
    def required_columns(self) -> list[str]:
        if self._is_verl:
            return ["answer"] if {"ground_truth", "ground_truths"} & set(self._required) else []
        return [name for name in self._required if name not in _TRL]

    def start(self, group: Sampled) -> Coroutine[Any, Any, Scores]:
        """A plain function runs now, outside any event loop, as it may start one of its own.

        The result has the function's scores under "", and what else it logged under "/name".
        """
        return self._as_verl(group) if self._is_verl else self._as_trl(group)

    @property
    def _required(self) -> list[str]:
        named = (p for p in self._parameters.values() if "VAR" not in p.kind.name)
        return [p.name for p in named if p.default is p.empty and p.name not in self._arguments]

    def _check(self, spec: str) -> None:
        def refuse(cause: str) -> PacelineError:
            return PacelineError(f"reward: {self.name} {cause}")

        if any(p.kind is p.POSITIONAL_ONLY for p in self._parameters.values()):
            raise refuse("must take its arguments by name")
        sees_completions = {"completions", "completion_ids"} & self._parameters.keys()
        if not self._is_verl and not sees_completions and (self._required or not self._takes_any):
            raise refuse("must take `completions` (as in TRL) or `solution_str` (as in verl)")
        if self._is_verl and (odd := [n for n in self._required if n.rstrip("s") not in _VERL]):
            raise refuse(f"needs {odd[0]!r}: give it in the reward's args")
        takes_others = self._takes_any and spec not in BUILT_IN
        if not takes_others and (odd := sorted(self._arguments.keys() - self._parameters.keys())):
            raise refuse(f"has no argument {odd[0]!r}")
        if spec == "regex" and "pattern" in self._arguments:
            try:
                re.compile(self._arguments["pattern"])
            except (re.error, TypeError) as error:
                raise refuse(f"has a bad pattern: {error}") from None

    def _as_trl(self, group: Sampled) -> Coroutine[Any, Any, Scores]:
        row, count, logged = group.row, len(group.texts), dict[str, Any]()
        is_chat = not isinstance(row["prompt"], str)
        result = self._call(
            {name: [value] * count for name, value in row.items()}
            | {
                "prompts": [row["prompt"]] * count,
                "completions": [
                    [{"role": "assistant", "content": t}] if is_chat else t for t in group.texts
                ],
                "completion_ids": group.ids,
                "trainer_state": SimpleNamespace(global_step=group.step, max_steps=group.steps),
                "log_metric": lambda name, value: logged.update({name: [value] * count}),
                "log_extra": lambda column, values: logged.update({column: list(values)}),
            }
        )

        async def finish() -> Scores:
            return self._scores(await _resolved(result), logged, count)

        return finish()

    def _as_verl(self, group: Sampled) -> Coroutine[Any, Any, Scores]:
        row, count = group.row, len(group.texts)
        shared = {
            "data_source": row.get("data_source"),
            "ground_truth": row.get("answer"),
            "extra_info": row.get("extra_info") or {},
        }
        if "solution_strs" in self._parameters:
            lists = {f"{name}s": [value] * count for name, value in shared.items()}
            started = self._call(lists | {"solution_strs": group.texts})
        else:
            started = [self._call(shared | {"solution_str": text}) for text in group.texts]

        async def finish() -> Scores:
            results = await asyncio.gather(*map(_resolved, await _resolved(started)))
            dicts = [one if isinstance(one, Mapping) else {"score": one} for one in results]
            names = dict.fromkeys(name for one in dicts for name in one if name != "score")
            logged = {name: [one.get(name) for one in dicts] for name in names}
            return self._scores([one["score"] for one in dicts], logged, count)

        return finish()

    def _call(self, arguments: dict[str, Any]) -> Any:
        wanted = {k: v for k, v in arguments.items() if self._takes_any or k in self._parameters}
        return self._function(**wanted | self._arguments)

    def _scores(self, result: Any, logged: dict[str, Any], count: int) -> Scores:
        if (
            isinstance(result, str | Mapping)
            or not hasattr(result, "__len__")
            or len(result) != count
        ):
            raise ValueError(f"{self.name} must return a list of {count} scores: {result!r:.200}")
        scores = {"": list(map(_finite, result))}
        for name, values in logged.items():
            if len(values) == count and all(isinstance(v, numbers.Real | None) for v in values):
                scores[f"/{name}"] = list(map(_finite, values))
        return scores


def _finite(value: Any) -> float | None:
    return None if value is None or not math.isfinite(value) else float(value)


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
