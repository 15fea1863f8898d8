"""1 if a completion's final answer equals the row's, else 0."""

import re
import threading
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from paceline.rewards.answers import after_hashes, boxed, marked_answer, tagged, text_of

# A minus right after a number or a bracket is a subtraction, not a sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)\]])[-\u2212])?(?:\\?\$)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+|/[1-9]\d*(?!\.?\d))?|(?<![\w.])\.\d+)"
)
_STATED = re.compile(
    r"(?:^A:|\banswer(?:\**:| is\b:?))\**[ \t]*(?=\S)", re.IGNORECASE | re.MULTILINE
)
_LATEX = re.compile(r"\\[a-zA-Z]*(?:frac|sqrt|pi|times|cdot)|\^")
_MAX_DIGITS = 1000
_SECONDS = 5


def math_reward(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float]:
    r"""The final answer is in the last `\boxed{}` or `<answer>`, else after `####`, else last.

    `answer` may be the answer alone, or a worked solution that marks it in the same ways.
    """
    pairs = zip(completions, answer, strict=True)
    return [float(_matches(text_of(completion), _truth(truth))) for completion, truth in pairs]


def _truth(answer: Any) -> str:
    text = f"{Decimal(repr(answer)):f}" if isinstance(answer, float) else str(answer)
    stated = _STATED.split(text)
    return (marked_answer(text) or stated[-1]).strip().removesuffix(".")


def _matches(completion: str, truth: str) -> bool:
    if (inside := boxed(completion)) is not None:
        expected, given = _NUMBER.fullmatch(truth), _NUMBER.fullmatch(inside)
        return _equal(given, expected) if given and expected else _equivalent(_box(inside), truth)
    completion = tagged(completion) or completion
    hashed = after_hashes(completion)
    numbers = list(_NUMBER.finditer(hashed or completion))
    # Plain numbers are nearly all of the work, and math-verify takes milliseconds for each.
    if (expected := _NUMBER.fullmatch(truth)) and numbers:
        near = hashed or completion[max(0, numbers[-1].start() - 20) :]
        if not _LATEX.search(near):
            return _equal(numbers[0 if hashed else -1], expected)
    final = hashed or _STATED.split(completion)[-1].strip().removesuffix(".")
    is_bare = not re.search(r"\n|\$|\\[(\[]|(?<![\\{])\b[A-Za-z]{2,} ", final)
    return _equivalent(_box(final) if is_bare else hashed or completion, truth)


def _equal(given: re.Match[str], expected: re.Match[str]) -> bool:
    def value(number: re.Match[str]) -> Fraction:
        return Fraction(number["digits"].replace(",", "")) * (-1 if number["sign"] else 1)

    if max(len(given[0]), len(expected[0])) >= _MAX_DIGITS:
        return given[0] == expected[0]
    return value(given) == value(expected)


def _box(text: str) -> str:
    return rf"\boxed{{{text.strip('$')}}}"


def _equivalent(given: str, truth: str) -> bool:
    import math_verify  # It brings sympy, which plain numbers need not wait for.

    if _words(given) == _words(_box(truth)):
        return True
    # Its deadline is an alarm signal, which only the main thread may set.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    is_prose = "$" in truth.strip("$") or "\n" in truth
    parsed = [
        math_verify.parse(text, parsing_timeout=seconds)
        for text in (truth if is_prose else _box(truth), given)
    ]
    return math_verify.verify(*parsed, timeout_seconds=seconds)


def _words(latex: str) -> str:
    r"""So that `\text{Evelyn}` is `evelyn`. Anything but plain words keeps its case."""
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", boxed(latex) or latex).strip()
    return " ".join(text.casefold().split()) if re.fullmatch(r"[A-Za-z ]{2,}", text) else text
