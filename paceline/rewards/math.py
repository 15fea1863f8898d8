"""The `math` reward, which compares a completion's final answer with the row's: docs/math.md."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from paceline.rewards import answers
from paceline.rewards.equivalence import are_equivalent, is_in_prose, split_choice, undelimited
from paceline.rewards.numerals import NUMBER, are_equal_numbers
from paceline.rewards.statements import Statement, statements
from paceline.thinking import after_thinking

_LATEX = re.compile(r"\\[a-zA-Z]*(?:frac|sqrt|pi|times|cdot|binom)|\^")  # \dfrac, x^2
_PROSE = re.compile(r"\n|\$|\\[(\[]|(?<![\\{])\b[A-Za-z]{2,} ")  # "so $x$", unlike "x + 1"
_WORDS = re.compile(r"[A-Za-z ]+")  # "New York"
_CLAUSE_END = re.compile(r",| \(| (?:because|since|as)\b")  # "Paris, as it is larger"
_NAMED_CHOICE = re.compile(r"(?i:option|choice) \(?([A-J])\b")  # "option (B)"
_HAS_MATH = re.compile(r"\d|\\")  # "7", "\pi"
_CALCULATION = re.compile(r"\d.*=")  # "9 * 2 = 18"
_EQUALS = re.compile(r"=|\\approx|\u2248")
_MIXED_NUMBER = re.compile(r"(\d) (\d+/\d)")  # "2 1/2"
# These match what follows a number:
_REMARK = re.compile(r"(?<=[\d$%]) \((?![^()]*\) ?=)")  # " (17 + 17)", but not " (1 + 1) = 68"
_ARITHMETIC = re.compile(r" ?[-+*/\u00d7\u00f7] ?\(?\$?\d| \d+/\d")  # " + 3", " 1/2"
_OR_ANOTHER = r"(?:, ?-?[\d.]+)*,? or \$?-?\d"  # ", 4 or 5"
_MORE_NUMBERS = re.compile(rf"{_OR_ANOTHER}|(?:(?:, ?|,? and )-?[\d.]+)+$")  # Or ", 4 and 5"


def math_reward(
    completions: Sequence[Any],
    answer: Sequence[Any],
    *,
    truncated: Sequence[bool] | None = None,
    begins_in_thinking: Sequence[bool] | None = None,
    **columns: Any,
) -> list[float | None]:
    """Grades the answer that follows the thinking: the marked one, else the stated, else the last.

    `answer` may be the answer alone, a worked solution that ends in it, or a list of its parts.
    """
    cases = zip(answers.replies(completions, truncated, begins_in_thinking), answer, strict=True)
    return [
        None if truth is None else float(reply is not None and _is_right(reply, truth))
        for reply, truth in cases
    ]


def _is_right(reply: str, answer: Any) -> bool:
    if not isinstance(answer, list | tuple):
        return _matches(reply, _truth(answer))
    if not any(isinstance(item, str) for item in answer) and _matches(reply, str(list(answer))):
        return True  # It may be an interval or a vector.
    parts: list[str] = []
    for part in map(_truth, answer):
        if not any(are_equivalent(part, earlier) for earlier in parts):
            parts.append(part)
    truth, boxes = ", ".join(parts), answers.last_boxes(reply, len(parts))
    return _matches(reply, truth) or (len(boxes) > 1 and are_equivalent(", ".join(boxes), truth))


def _truth(answer: Any) -> str:
    text = f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer)
    text = after_thinking(text) or text
    stated = (statement.value or statement.sentence for statement in statements(text))
    final = answers.marked_answer(text) or next(stated, text)
    return undelimited(final.strip().removesuffix("."))


def _matches(reply: str, truth: str) -> bool:
    if not truth:
        return False
    if (inside := answers.boxed(reply)) is not None:
        return are_equivalent(inside, truth)
    reply = answers.tagged(reply) or reply
    expected = NUMBER.fullmatch(truth)
    if hashed := answers.after_hashes(reply):
        if expected and (first := NUMBER.search(hashed)) and not _LATEX.search(hashed):
            hashed = hashed[first.start() :]
        reply = f"The answer is {hashed}"
    if expected:
        return _gives_number(reply, expected)
    stated = list(statements(reply))
    if with_value := next((statement for statement in stated if statement.value), None):
        return are_equivalent(with_value.value, truth)
    if stated:
        sentence = stated[0].sentence
        if not _PROSE.search(sentence):
            return are_equivalent(sentence, truth)
        if choice := _NAMED_CHOICE.match(sentence):
            return are_equivalent(choice[1], truth)
        first_clause = _CLAUSE_END.split(sentence)[0]
        if _WORDS.fullmatch(first_clause) and are_equivalent(first_clause, truth):
            return True
    return _ends_with(reply, truth)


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
    value = _REMARK.split(split_choice(statement.value)[1])[0]
    if _CALCULATION.search(value) and not statement.is_firm:
        return None  # A first step of the working.
    if not _HAS_MATH.search(value):
        numbers = list(NUMBER.finditer(statement.sentence))
        is_plain = len(numbers) == 1 and not re.search(r"\bnot\b", statement.sentence)
        if statement.is_firm and is_plain and not _is_within_latex(numbers[0]):
            return are_equal_numbers(numbers[0], expected)
        return None
    sides = _EQUALS.split(undelimited(value))
    value = next((side for side in reversed(sides) if _HAS_MATH.search(side)), value).strip()
    if not (number := NUMBER.search(value)) or _is_within_latex(number):
        return are_equivalent(value, expected[0])
    if _ARITHMETIC.match(value, number.end()):
        return are_equivalent(_MIXED_NUMBER.sub(r"\1+\2", value), expected[0])
    after = statement.sentence.rpartition(value)[2]
    is_hedged = _MORE_NUMBERS.match(value[number.end() :] + after)
    return not is_hedged and are_equal_numbers(number, expected)


def _is_within_latex(number: re.Match[str]) -> bool:
    before = number.string[max(0, number.start() - 20) : number.start()]
    return bool(_LATEX.search(before) or _LATEX.search(number.string[number.end() :][:20]))


def _ends_with(reply: str, truth: str) -> bool:
    """Returns whether the last expression of a reply that marks and states none is the answer."""
    text = reply.strip().removesuffix(".")
    end = text[-answers.MAX_LENGTH :]
    is_words = text == truth or split_choice(end)[0] or _WORDS.fullmatch(end)
    if is_words or not _PROSE.search(end):
        return are_equivalent(text, truth)
    return is_in_prose(end, truth)
