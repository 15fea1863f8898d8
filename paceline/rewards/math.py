"""1 if a completion's final answer equals the row's, else 0."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

# A minus right after a number or a bracket is a subtraction, not a sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)\]])[-\u2212])?(?:\\?\$)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+|/[1-9]\d*(?!\.?\d))?|(?<![\w.])\.\d+)"
)
_MAX_DIGITS = 1000


def math_reward(completions: Sequence[Any], answer: Sequence[Any], **columns: Any) -> list[float]:
    r"""The final answer is the last `\boxed{}`, else what follows `####`, else the last number.

    `answer` may be the answer alone, or a worked solution that marks it in the same ways.
    """
    pairs = zip(completions, answer, strict=True)
    return [float(_matches(text_of(completion), str(truth))) for completion, truth in pairs]


def text_of(completion: Any) -> str:
    """For a chat prompt, a completion is a list of messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _matches(completion: str, truth: str) -> bool:
    truth = (_boxed(truth) or _after_hashes(truth) or truth).strip()
    boxed, hashed = _boxed(completion), _after_hashes(completion)
    expected = _NUMBER.fullmatch(truth.rstrip("."))
    if expected and (boxed is None or _NUMBER.fullmatch(boxed)):
        numbers = list(_NUMBER.finditer(boxed or hashed or completion))
        given = numbers[:1] if hashed else numbers[-1:]
        return any(len(n[0]) < _MAX_DIGITS and _value(n) == _value(expected) for n in given)
    marked = boxed or hashed
    return _equivalent(rf"\boxed{{{marked}}}" if marked else completion, rf"\boxed{{{truth}}}")


def _value(number: re.Match[str]) -> Fraction:
    return Fraction(number["digits"].replace(",", "")) * (-1 if number["sign"] else 1)


def _boxed(text: str) -> str | None:
    _, found, rest = text.rpartition(r"\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:end].strip()
    return None


def _after_hashes(text: str) -> str | None:
    _, found, rest = text.rpartition("####")
    line = rest.strip().partition("\n")[0].strip()
    # Markdown headings start with #### too.
    is_heading = re.match(r"[*_]*[A-Za-z]{3,}\b.*[ :]|\d+\. +\S", line) and "\n" in rest.strip()
    return line if found and line and not is_heading else None


def _equivalent(given: str, truth: str) -> bool:
    import math_verify  # It brings sympy, which plain numbers need not wait for.

    return math_verify.verify(math_verify.parse(truth), math_verify.parse(given))
