"""Rewards that compare text."""

import re
from collections.abc import Sequence
from typing import Any

from paceline.rewards.answers import marked_answer, text_of


def exact_reward(
    completions: Sequence[Any], answer: Sequence[Any], ignore_case: bool = False, **columns: Any
) -> list[float]:
    """1 if the completion, or the answer that it marks, is the row's answer but for spacing."""

    def forms(text: str) -> set[str]:
        text = text.casefold() if ignore_case else text
        return {" ".join(form.split()) for form in (text, marked_answer(text) or text)}

    pairs = zip(completions, answer, strict=True)
    return [float(bool(forms(text_of(given)) & forms(str(truth)))) for given, truth in pairs]


def regex_reward(
    completions: Sequence[Any],
    pattern: str | Sequence[str],
    answer: Sequence[Any] | None = None,
    **columns: Any,
) -> list[float]:
    """1 if the pattern is found. Its group named `answer`, if any, must be the row's answer too."""
    patterns = [pattern] * len(completions) if isinstance(pattern, str) else pattern
    scores = []
    for index, completion in enumerate(completions):
        matches = list(re.finditer(patterns[index], text_of(completion), re.DOTALL))
        if matches and "answer" in matches[-1].groupdict():
            if answer is None:
                raise ValueError("the pattern has a group named answer, but the row has no answer")
            scores.append(float((matches[-1]["answer"] or "").strip() == str(answer[index])))
        else:
            scores.append(float(bool(matches)))
    return scores
