"""1 if a completion's final answer equals the row's, else 0. docs/math.md has the rules."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from paceline.rewards.answers import (
    after_hashes,
    boxed,
    last_boxes,
    marked_answer,
    marks_answer_before_cut,
    replies,
    tagged,
)
from paceline.rewards.equivalence import (
    MAX_LENGTH,
    are_equivalent,
    is_in_prose,
    split_choice,
    undelimited,
)
from paceline.rewards.numerals import NUMBER, are_equal_numbers
from paceline.rewards.statements import Statement, statements
from paceline.thinking import after_thinking

_LATEX = re.compile(r"\\[a-zA-Z]*(?:frac|sqrt|pi|times|cdot|binom)|\^")
_PROSE = re.compile(r"\n|\$|\\[(\[]|(?<![\\{])\b[A-Za-z]{2,} ")
_ARITHMETIC = re.compile(r" ?[-+*/\u00d7\u00f7] ?\(?\$?\d| \d+/\d")
_MORE_NUMBERS = re.compile(r"(?:, ?-?[\d.]+)*,? or \$?-?\d|(?:(?:, ?|,? and )-?[\d.]+)+$")


def math_reward(
    completions: Sequence[Any],
    answer: Sequence[Any],
    *,
    truncated: Sequence[bool] | None = None,
    begins_in_thinking: Sequence[bool] | None = None,
    **columns: Any,
) -> list[float]:
    """Grades the answer that follows the thinking: the marked one, else the stated, else the last.

    `answer` may be the answer alone, a worked solution that ends in it, or a list of its parts.
    """
    cut = truncated or [False] * len(completions)
    cases = zip(replies(completions, begins_in_thinking), answer, cut, strict=True)
    return [float(_is_right(*case)) for case in cases]


def _is_right(reply: str | None, answer: Any, is_cut: bool) -> bool:
    if reply is None or (is_cut and not marks_answer_before_cut(reply)):
        return False
    if not isinstance(answer, list | tuple):
        return _matches(reply, _truth(answer))
    if not any(isinstance(item, str) for item in answer) and _matches(reply, str(list(answer))):
        return True  # It may be an interval or a vector.
    parts: list[str] = []
    for part in map(_truth, answer):
        if not any(are_equivalent(part, earlier) for earlier in parts):
            parts.append(part)
    truth, boxes = ", ".join(parts), last_boxes(reply, len(parts))
    return _matches(reply, truth) or (len(boxes) > 1 and are_equivalent(", ".join(boxes), truth))


def _truth(answer: Any) -> str:
    text = f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer)
    text = after_thinking(text) or text
    stated = (statement.value or statement.sentence for statement in statements(text))
    return undelimited((marked_answer(text) or next(stated, text)).strip().removesuffix("."))


def _matches(reply: str, truth: str) -> bool:
    if not truth:
        return False
    if (inside := boxed(reply)) is not None:
        return are_equivalent(inside, truth)
    reply = tagged(reply) or reply
    expected = NUMBER.fullmatch(truth)
    if hashed := after_hashes(reply):
        if expected and (first := NUMBER.search(hashed)) and not _LATEX.search(hashed):
            hashed = hashed[first.start() :]
        reply = f"The answer is {hashed}"
    if expected:
        return _gives_number(reply, expected)
    stated = list(statements(reply))
    if with_value := next((statement for statement in stated if statement.value), None):
        return are_equivalent(with_value.value, truth)
    if stated and not _PROSE.search(stated[0].sentence):
        return are_equivalent(stated[0].sentence, truth)
    if stated and (choice := re.match(r"(?i:option|choice) \(?([A-J])\b", stated[0].sentence)):
        return are_equivalent(choice[1], truth)
    if stated and _is_in_words(stated[0].sentence, truth):
        return True
    return _ends_with(reply, truth)


def _is_in_words(sentence: str, truth: str) -> bool:
    """Returns whether a sentence's first clause is the answer: "New York, as it is larger"."""
    clause = re.split(r",| \(| (?:because|since|as)\b", sentence)[0]
    return bool(re.fullmatch(r"[A-Za-z ]+", clause)) and are_equivalent(clause, truth)


def _gives_number(reply: str, expected: re.Match[str]) -> bool:
    for statement in statements(reply):
        if (verdict := _states_number(statement, expected)) is not None:
            return verdict
    numbers = list(NUMBER.finditer(reply))
    if numbers and not _is_within_latex(numbers[-1]):
        return are_equal_numbers(numbers[-1], expected)
    return _ends_with(reply, expected[0])


def _states_number(statement: Statement, expected: re.Match[str]) -> bool | None:
    """Returns whether a statement gives the expected number, or None if it settles on none."""
    value = split_choice(statement.value)[1]
    value = re.split(r"(?<=[\d$%]) \((?![^()]*\) ?=)", value)[0]  # A remark, as in 34 (17 + 17).
    if re.search(r"\d.*=", value) and not statement.is_firm:
        return None  # A first step of the working.
    if not re.search(r"\d|\\", value):
        numbers = list(NUMBER.finditer(statement.sentence))
        is_plain = len(numbers) == 1 and not re.search(r"\bnot\b", statement.sentence)
        if statement.is_firm and is_plain and not _is_within_latex(numbers[0]):
            return are_equal_numbers(numbers[0], expected)
        return None
    sides = re.split(r"=|\\approx|\u2248", undelimited(value))
    value = next((side for side in reversed(sides) if re.search(r"\d|\\", side)), value).strip()
    if not (number := NUMBER.search(value)) or _is_within_latex(number):
        return are_equivalent(value, expected[0])
    if _ARITHMETIC.match(value, number.end()):
        return are_equivalent(re.sub(r"(\d) (\d+/\d)", r"\1+\2", value), expected[0])
    after = statement.sentence.rpartition(value)[2]
    is_hedged = _MORE_NUMBERS.match(value[number.end() :] + after)
    return not is_hedged and are_equal_numbers(number, expected)


def _is_within_latex(number: re.Match[str]) -> bool:
    before = number.string[max(0, number.start() - 20) : number.start()]
    return bool(_LATEX.search(before) or _LATEX.search(number.string[number.end() :][:20]))


def _ends_with(reply: str, truth: str) -> bool:
    """Returns whether the last expression of a reply that marks and states none is the answer."""
    text = reply.strip().removesuffix(".")
    end = text[-MAX_LENGTH:]
    is_words = text == truth or split_choice(end)[0] or re.fullmatch(r"[A-Za-z ]+", end)
    if is_words or not _PROSE.search(end):
        return are_equivalent(text, truth)
    return is_in_prose(end, truth)
