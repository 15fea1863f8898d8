"""The `exact` and `regex` rewards, which compare text."""

import json
import re
from collections.abc import Sequence
from typing import Any

from paceline.rewards.answers import marked_answer, replies, text_of
from paceline.thinking import after_thinking


def exact_reward(
    completions: Sequence[Any],
    answer: Sequence[Any],
    ignore_case: bool = False,
    *,
    truncated: Sequence[bool] | None = None,
    begins_in_thinking: Sequence[bool] | None = None,
    **columns: Any,
) -> list[float | None]:
    """Returns 1 if the reply, or the answer that it marks, is the row's answer but for spacing."""

    def forms(text: str) -> set[str]:
        text = text.casefold() if ignore_case else text
        return {" ".join(form.split()) for form in (text, marked_answer(text) or text)}

    def matches(reply: str, truth: Any) -> bool:
        return any(forms(reply) & forms(text) for text in _accepted(truth))

    cases = zip(replies(completions, truncated, begins_in_thinking), answer, strict=True)
    return [
        None if truth is None else float(reply is not None and matches(reply, truth))
        for reply, truth in cases
    ]


def _accepted(answer: Any) -> list[str]:
    """Returns the texts that count as right. A list of texts names alternatives."""
    if not isinstance(answer, list | tuple):
        return [after_thinking(str(answer)) or str(answer)]
    whole = [str(answer), json.dumps(answer, ensure_ascii=False)]
    are_alternatives = len(answer) == 1 or all(isinstance(item, str) for item in answer)
    return [*whole, *map(str, answer)] if are_alternatives else whole


def regex_reward(
    completions: Sequence[Any],
    pattern: str | Sequence[str | None],
    answer: Sequence[Any] | None = None,
    **columns: Any,
) -> list[float | None]:
    """Returns 1 if the pattern is found, and any group named `answer` is the row's answer."""
    patterns = [pattern] * len(completions) if isinstance(pattern, str) else pattern
    scores: list[float | None] = []
    for index, completion in enumerate(completions):
        if (own := patterns[index]) is None:
            scores.append(None)
            continue
        compiled = re.compile(own, re.DOTALL)
        matches = list(compiled.finditer(text_of(completion)))
        if "answer" not in compiled.groupindex:
            scores.append(float(bool(matches)))
        elif answer is None or answer[index] is None:
            scores.append(None)
        else:
            found = (matches[-1]["answer"] or "").strip() if matches else None
            scores.append(float(found == str(answer[index])))
    return scores
