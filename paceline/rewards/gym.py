"""The `reasoning-gym` reward, which asks the task that generated a row to score the answer."""

import ast
import functools
import inspect
import re
from collections.abc import Sequence
from typing import Any

from paceline.rewards.answers import marked_answer, replies, tagged

_EVALUATES = re.compile(r"\b(eval|parse_expr|sympify)\((?!entry)")
_MATHS = re.compile(r"[A-Z]+|\w|e\d+|a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|pi|Abs")


def reasoning_gym_reward(
    completions: Sequence[Any],
    reasoning_gym: Sequence[dict[str, Any] | None],
    *,
    truncated: Sequence[bool] | None = None,
    begins_in_thinking: Sequence[bool] | None = None,
    **columns: Any,
) -> list[float | None]:
    """Scores the answer that a reply marks, or else the whole reply, from 0 to 1."""
    cases = zip(replies(completions, truncated, begins_in_thinking), reasoning_gym, strict=True)
    return [_score(reply, **row) if row else None for reply, row in cases]


def _score(reply: str | None, task: str, settings: str, entry: dict[str, Any]) -> float:
    dataset, evaluates = _dataset(task, settings)
    answer = reply and (tagged(reply) or marked_answer(reply) or reply.strip())
    if not answer or (evaluates and _could_run_code(answer)):
        return 0.0
    if task in ("arc_agi", "rearc"):  # They compare tuples, which a row holds as lists.
        output = tuple(map(tuple, entry["metadata"]["output"]))
        entry = entry | {"metadata": entry["metadata"] | {"output": output}}
    try:
        return float(dataset.score_answer(answer, entry))
    except Exception:  # Some tasks raise on an answer that they cannot parse.
        return 0.0


@functools.cache
def _dataset(task: str, settings: str) -> tuple[Any, bool]:
    """Returns a task's data set, and whether its scorer hands the answer to Python's `eval`."""
    from reasoning_gym import create_dataset

    dataset = create_dataset(task, seed=0, size=1, **ast.literal_eval(settings))
    return dataset, bool(_EVALUATES.search(inspect.getsource(dataset.score_answer)))


def _could_run_code(answer: str) -> bool:
    """Returns whether an answer is more than a literal or a formula. SymPy evaluates strings."""
    passes_a_string = "(" in answer and ("'" in answer or '"' in answer)
    return passes_a_string or not all(map(_MATHS.fullmatch, re.findall(r"[^\W\d]\w*", answer)))
