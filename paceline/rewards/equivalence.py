"""Decides whether two short answers mean the same."""

import math
import re
import threading
from typing import Any

from paceline.rewards.numerals import NUMBER, are_equal_numbers, with_exact_powers

MAX_LENGTH = 2000
"""Of an answer that is parsed. Longer ones are compared as text."""

_SECONDS = 5
_FONT = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf)\s?\{([^{}]*)\}")
_SPACE = re.compile(r"\\[ ,;:!]|\\q?quad|~|\*\*")
_CHOICE = re.compile(
    r"(?:(?i:option|choice) )?(?:\( ?(?P<inside>[A-J]) ?\)[.:]?|(?P<bare>[A-J])(?:[.:)](?= |$)|$))"
    r"(?P<value>(?!.*(?:\([A-J]\)|\b(?:or|and) [A-J]\b|\b[B-J][.)] )).*)"
)


def are_equivalent(given: str, truth: str) -> bool:
    """Returns whether an answer is the true one: as a number, a choice, words or LaTeX."""
    if max(len(given), len(truth)) > MAX_LENGTH:
        return given.split() == truth.split()
    given, truth = undelimited(given), undelimited(truth)
    # Plain numbers are nearly all of the work, and math-verify takes milliseconds for each.
    if (number := NUMBER.fullmatch(given)) and (expected := NUMBER.fullmatch(truth)):
        return are_equal_numbers(number, expected)
    (letter, value), (true_letter, true_value) = split_choice(given), split_choice(truth)
    if letter and true_letter:
        return letter == true_letter
    if (letter and value) or true_value != truth:
        if true_letter and _words(given).strip("()") == true_letter.lower():
            return True
        if value and true_value:
            return are_equivalent(value, true_value)
    return _words(given) == _words(truth) or is_in_prose(_box(given), truth)


def is_in_prose(prose: str, truth: str) -> bool:
    """Returns whether the last expression that math-verify finds in a text is the true one."""
    truth = undelimited(truth[-MAX_LENGTH:])
    texts = truth if "$" in truth.replace(r"\$", "") or "\n" in truth else _box(truth), prose
    if _verified(*map(with_exact_powers, texts)):
        return True
    # Beside another answer that has Euler's number, 2e-1 is 2e - 1.
    has_eulers_number = any(re.search(r"\de\b(?![-+]\d)", text) for text in texts)
    return has_eulers_number and _verified(*(re.sub(r"(\de)\b", r"\1 ", text) for text in texts))


def split_choice(answer: str) -> tuple[str | None, str]:
    r"""Returns the letter and the value of a choice such as `\textbf{(B)}\ 12`.

    Any other answer has no letter, and is its own value.
    """
    text = " ".join(_SPACE.sub(" ", _FONT.sub(r"\1", _FONT.sub(r"\1", answer))).split())
    if choice := _CHOICE.fullmatch(text):
        return choice["inside"] or choice["bare"], choice["value"].strip()
    return None, answer


def undelimited(latex: str) -> str:
    """Returns an expression without the delimiters of bold or of math around it."""
    text = latex.strip().strip("*").strip()
    for opening, closing in ("$$", "$$"), ("$", "$"), (r"\(", r"\)"), (r"\[", r"\]"):
        inside = text.removeprefix(opening).removesuffix(closing)
        if text.startswith(opening) and closing not in inside.replace(r"\$", ""):
            return inside.strip()
    return text


def _box(text: str) -> str:
    return rf"\boxed{{{text.replace('$', '') if text.count('$') > 1 else text}}}"


def _words(latex: str) -> str:
    r"""So that `\text{Evelyn}` is `evelyn`. Anything but plain words keeps its case."""
    text = _FONT.sub(r"\1", latex).strip()
    return " ".join(text.casefold().split()) if re.fullmatch(r"[A-Za-z ]{2,}", text) else text


def _verified(truth: str, given: str) -> bool:
    import math_verify  # It brings sympy, which plain numbers need not wait for.
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # Its deadline is an alarm signal, which only the main thread may set.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    parsed = [math_verify.parse(text, parsing_timeout=seconds) for text in (truth, given)]
    if not math_verify.verify(*parsed, timeout_seconds=seconds):
        return False
    # Its tolerances are absolute, so it takes all tiny values for one. Scale them, and ask again.
    try:
        scales = timeout(seconds)(_orders_of_magnitude)([*parsed[0], *parsed[1]])
    except TimeoutException:
        return False
    zeros, widest = -min(scales, default=0), max(map(abs, scales), default=0)
    is_equal = widest <= 3 or math_verify.verify(
        *parsed,
        float_rounding=max(6, zeros + 3),
        numeric_precision=15 + 2 * widest if widest > 6 else 15,
        timeout_seconds=seconds,
    )
    return bool(is_equal)  # It may be SymPy's own true.


def _orders_of_magnitude(expressions: list[Any]) -> list[int]:
    """Returns the power of ten of each part of these expressions that is a number, but for 0."""
    import sympy

    roots = [sympy.sympify(one) for one in expressions if not isinstance(one, str)]
    parts = (part for root in roots for part in sympy.preorder_traversal(root))
    orders = []
    for part in parts:
        if isinstance(part, sympy.Expr) and part.is_number:
            try:
                size = abs(part.evalf())
                if size.is_Float and size.is_comparable:  # A true 0 may come out as 0.e-125.
                    orders.append(math.floor(sympy.log(size) / math.log(10)))
            except (ArithmeticError, TypeError, ValueError, AttributeError):
                continue  # What a model writes need not have a value.
    return orders
