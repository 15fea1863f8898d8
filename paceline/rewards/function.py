"""Loads a reward function, checks its signature, and calls it for a group."""

import asyncio
import inspect
import itertools
import re
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from paceline.config.load import validated
from paceline.config.rewards import RewardConfig
from paceline.data import Row
from paceline.data.columns import Sparse
from paceline.errors import PacelineError
from paceline.plugins.forks import forks_end_here
from paceline.plugins.loader import load_function
from paceline.rewards.outcome import Outcome
from paceline.rewards.shapes import as_chat, as_text

BUILT_IN = {
    "math": "paceline.rewards.math:math_reward",
    "exact": "paceline.rewards.text:exact_reward",
    "regex": "paceline.rewards.text:regex_reward",
    "reasoning-gym": "paceline.rewards.gym:reasoning_gym_reward",
    "judge": "paceline.rewards.judge:Judge",
    "code": "paceline.rewards.code.reward:Code",
}
# The arguments that a function can get, besides the row's columns.
_TRL = ("completions", "completion_ids", "prompts", "trainer_state", "log_metric", "log_extra")
_OURS = ("truncated", "begins_in_thinking")
_VERL = ("solution_str", "ground_truth", "data_source", "extra_info")


@dataclass(frozen=True)
class SampledGroup:
    """A sampled group, as reward functions see it."""

    row: Row
    texts: list[str]
    ids: list[list[int]]
    step: int = 0
    steps: int = 0
    truncated: list[bool] | None = None
    """For each completion, whether it ran out of tokens. By default none did."""
    begins_in_thinking: bool = False
    """Whether the rendered prompt ends with an opening thinking tag."""


def metric_names(rewards: Sequence[RewardConfig]) -> list[str]:
    """Returns each function's name in the metrics. One that is taken gets `_2`, `_3` and so on."""
    names: list[str] = []
    for name in map(_name, rewards):
        candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        names.append(next(candidate for candidate in candidates if candidate not in names))
    return names


def ambiguous_column(name: str) -> str:
    """Returns the message for a data column that has the name of one of Paceline's arguments."""
    return (
        f"the column {name!r} has the name of an argument that Paceline gives to rewards, and the "
        "reward's code uses that name: rename the column"
    )


class RewardFunction:
    """Calls one function by TRL's convention or by verl's, whichever its signature shows."""

    def __init__(self, settings: RewardConfig, system_prompt: str | None = None) -> None:
        """`system_prompt` is put before each prompt that is given as a chat and has none."""
        if ":" not in (spec := _spec(settings)):
            raise PacelineError(
                f"unknown reward {spec!r}: use {', '.join(BUILT_IN)}, file.py:function "
                "or module:function"
            )
        self._function, self.code = load_function(spec, "reward")
        self.name, self._system_prompt = _name(settings), system_prompt
        self._is_built_in = settings.name in BUILT_IN
        self._arguments: dict[str, Any] = settings.args
        if self._is_built_in and isinstance(self._function, type):
            self._function = constructed(self._function, settings.args, f"reward: {self.name}")
            self._arguments = {}
        try:
            self._parameters = inspect.signature(self._function).parameters
        except ValueError:
            raise PacelineError(f"reward: the signature of {self.name} cannot be read") from None
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        self.is_verl = bool({"solution_str", "solution_strs"} & self._parameters.keys())
        named = (p for p in self._parameters.values() if "VAR" not in p.kind.name)
        self._required = [
            p.name for p in named if p.default is p.empty and p.name not in self._arguments
        ]
        if problem := self._signature_problem(settings.name):
            raise PacelineError(f"reward: {self.name} {problem}")
        self.ambiguous_names = [name for name in _OURS if self._could_read(name)]
        """Names under which it could expect either a data column or Paceline's own argument."""

    @property
    def required_columns(self) -> list[str]:
        if self.is_verl:
            return ["answer"] if {"ground_truth", "ground_truths"} & set(self._required) else []
        names = [name for name in self._required if name not in (*_TRL, *_OURS)]
        if self._is_built_in:
            return [*map(Sparse, names), *getattr(self._function, "required_columns", ())]
        return names

    def start(self, group: SampledGroup, is_chat: bool) -> Coroutine[Any, Any, Outcome]:
        """Returns a coroutine for the outcome.

        A plain function runs now, outside any event loop, as it may start one of its own.
        """
        return self._start_verl(group) if self.is_verl else self._start_trl(group, is_chat)

    def _could_read(self, argument: str) -> bool:
        """Returns whether the function gets this argument, and the user's code spells its name."""
        is_given = self._takes_any or argument in self._parameters
        if self.is_verl or not is_given or argument in self._arguments:
            return False
        return any(re.search(rf"\b{argument}\b", s.text) for s in self.code.modules.values())

    def _signature_problem(self, spec: str) -> str | None:
        if any(p.kind is p.POSITIONAL_ONLY for p in self._parameters.values()):
            return "must take its arguments by name"
        sees_completions = {"completions", "completion_ids", "truncated"} & self._parameters.keys()
        if not self.is_verl and not sees_completions and (self._required or not self._takes_any):
            return "must take `completions` (as in TRL) or `solution_str` (as in verl)"
        if self.is_verl and (unknown := [n for n in self._required if n.rstrip("s") not in _VERL]):
            return f"needs {unknown[0]!r}: give it in the reward's args"
        unknown = sorted(self._arguments.keys() - self._parameters.keys())
        if unknown and (self._is_built_in or not self._takes_any):
            return f"has no argument {unknown[0]!r}"
        if spec == "regex" and "pattern" in self._arguments:
            try:
                pattern = re.compile(self._arguments["pattern"])
            except (re.error, TypeError) as error:
                return f"has a bad pattern: {error}"
            self._required += pattern.groupindex.keys() & {"answer"}
        return None

    def _start_trl(self, group: SampledGroup, is_chat: bool) -> Coroutine[Any, Any, Outcome]:
        row, count = group.row, len(group.texts)
        logged: dict[str, Any] = {}
        if clashes := [name for name in self.ambiguous_names if name in row]:
            raise PacelineError(ambiguous_column(clashes[0]))
        prompt = as_chat(row["prompt"], self._system_prompt) if is_chat else as_text(row["prompt"])
        replies = [[{"role": "assistant", "content": text}] for text in group.texts]
        arguments = {
            "prompts": [prompt] * count,
            "completions": replies if is_chat else list(group.texts),
            "completion_ids": group.ids,
            "truncated": list(group.truncated or [False] * count),
            "begins_in_thinking": [group.begins_in_thinking] * count,
            "trainer_state": SimpleNamespace(global_step=group.step, max_steps=group.steps),
            "log_metric": lambda name, value: logged.update({name: [value] * count}),
            "log_extra": lambda column, values: logged.update({column: list(values)}),
        }
        if self._is_built_in:
            row = dict.fromkeys(self.required_columns) | row
        result = self._call({name: [value] * count for name, value in row.items()} | arguments)
        return self._outcome(result, logged, count)

    def _start_verl(self, group: SampledGroup) -> Coroutine[Any, Any, Outcome]:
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

        async def finish() -> Outcome:
            results = await asyncio.gather(*map(_resolved, await _resolved(started)))
            dicts = [one if isinstance(one, Mapping) else {"score": one} for one in results]
            names = dict.fromkeys(name for one in dicts for name in one if name != "score")
            logged = {name: [one.get(name) for one in dicts] for name in names}
            return await self._outcome([one["score"] for one in dicts], logged, count)

        return finish()

    def _call(self, arguments: dict[str, Any]) -> Any:
        wanted = {k: v for k, v in arguments.items() if self._takes_any or k in self._parameters}
        with forks_end_here():
            return self._function(**wanted | self._arguments)

    async def _outcome(self, returned: Any, logged: dict[str, Any], count: int) -> Outcome:
        result = await _resolved(returned)
        is_list = hasattr(result, "__len__") and not isinstance(result, str | Mapping)
        if not is_list or len(result) != count:
            raise ValueError(f"{self.name} must return a list of {count} scores: {result!r:.200}")
        return Outcome.of(result, logged)


def constructed(kind: Any, args: dict[str, Any], label: str) -> Any:
    """Builds a built-in whose args are its fields, so that no column can stand in for one."""
    if unknown := args.keys() - kind.model_fields.keys():  # Its value may be a secret.
        known = ", ".join(kind.model_fields)
        raise PacelineError(f"{label} has no argument {min(unknown)!r}: use {known}")
    return validated(kind, args, f"{label}: ")


def _spec(settings: RewardConfig) -> str:
    spec = BUILT_IN.get(settings.name, settings.name)
    return f"{spec}:compute_score" if spec.endswith(".py") else spec


def _name(settings: RewardConfig) -> str:
    return settings.name if settings.name in BUILT_IN else _spec(settings).rpartition(":")[2]


async def _resolved(value: Any) -> Any:
    with forks_end_here():
        return await value if inspect.isawaitable(value) else value
