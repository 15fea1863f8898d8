"""Finds the function that the `reward` setting names, and calls it for one group."""

import hashlib
import importlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from paceline.data import Row
from paceline.errors import PacelineError, describe

BUILT_IN = {"math": "paceline.rewards.math:math_reward"}
_SUPPLIED = ("prompts", "completions", "completion_ids")


class Reward:
    """A function with TRL's signature: lists in, a list of scores out."""

    def __init__(self, spec: str) -> None:
        source, _, name = BUILT_IN.get(spec, spec).rpartition(":")
        if not source:
            raise PacelineError(
                f"unknown reward {spec!r}: use {', '.join(BUILT_IN)}, file.py:function "
                "or module:function"
            )
        module = _import(source)
        if not callable(getattr(module, name, None)):
            raise PacelineError(f"reward: {source} has no function {name!r}")
        self._function: Callable[..., Any] = getattr(module, name)
        self._parameters = inspect.signature(self._function).parameters
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        self.sha256 = hashlib.sha256(Path(module.__file__ or "").read_bytes()).hexdigest()

    @property
    def required_columns(self) -> list[str]:
        return [
            name
            for name, p in self._parameters.items()
            if p.default is p.empty
            and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            and name not in _SUPPLIED
        ]

    def __call__(self, row: Row, texts: list[str], ids: list[list[int]]) -> list[float | None]:
        """None stands for a completion that has no usable score."""
        is_chat = not isinstance(row["prompt"], str)
        arguments = {name: [value] * len(texts) for name, value in row.items()} | {
            "prompts": [row["prompt"]] * len(texts),
            "completions": [[{"role": "assistant", "content": t}] if is_chat else t for t in texts],
            "completion_ids": ids,
        }
        wanted = {k: v for k, v in arguments.items() if self._takes_any or k in self._parameters}
        result = self._function(**wanted)
        if not hasattr(result, "__len__") or len(result) != len(texts):
            raise ValueError(f"expected a list of {len(texts)} scores, got {result!r:.200}")
        scores = [math.nan if score is None else float(score) for score in result]
        return [score if math.isfinite(score) else None for score in scores]


def _import(source: str) -> ModuleType:
    try:
        return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except (Exception, SystemExit) as error:
        raise PacelineError(f"reward: cannot import {source}: {describe(error)}") from None


def _import_module(name: str) -> ModuleType:
    sys.path.append("")  # A console script, unlike `python -m`, leaves the working directory out.
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    spec = importlib.util.spec_from_file_location(f"_reward_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From source: cached bytecode is trusted by size and second, which a quick edit can keep.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
