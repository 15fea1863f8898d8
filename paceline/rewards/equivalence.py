"""Decides whether two short answers mean the same."""

import contextlib
import math
import re
import threading
from typing import Any

from paceline.rewards.answers import MAX_LENGTH
from paceline.rewards.numerals import NUMBER, are_equal_numbers, with_exact_powers

_TIMEOUT_SECONDS = 5
_FONT = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf)\s?\{([^{}]*)\}")  # \text{cm}
_SPACING_OR_BOLD = re.compile(r"\\[ ,;:!]|\\q?quad|~|\*\*")  # \, \quad ~ **
_LETTER = r"\( ?(?P<inside>[A-J]) ?\)[.:]?|(?P<bare>[A-J])(?:[.:)](?= |$)|$)"  # "(B)", "B.", "B"
_ANOTHER_LETTER = r"\([A-J]\)|\b(?:or|and) [A-J]\b|\b[B-J][.)] "  # "(C)", "or C", "C) "
_CHOICE = re.compile(  # "Option (B) 12", but not "(B) or (C)"
    rf"(?:(?i:option|choice) )?(?:{_LETTER})(?P<value>(?!.*(?:{_ANOTHER_LETTER})).*)"
)
_PLAIN_WORDS = re.compile(r"[A-Za-z ]{2,}")  # "New York"
_DIGIT_THEN_E = re.compile(r"(\de)\b")  # "2e", "2e-1"
_TIMES_EULERS_NUMBER = re.compile(r"\de\b(?![-+]\d)")  # "2e - 1", but not "2e-1"


def are_equivalent(given: str, truth: str) -> bool:
    """Returns whether an answer is the true one: as a number, a choice, words or LaTeX."""
    if max(len(given), len(truth)) > MAX_LENGTH:
        return given.split() == truth.split()
    given, truth = undelimited(given), undelimited(truth)
    # Plain numbers are nearly all of the work, and math-verify takes milliseconds for each.
    if (number := NUMBER.fullmatch(given)) and (expected := NUMBER.fullmatch(truth)):
        return are_equal_numbers(number, expected)
    letter, value = split_choice(given)
    true_letter, true_value = split_choice(truth)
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
    has_eulers_number = any(_TIMES_EULERS_NUMBER.search(text) for text in texts)
    return has_eulers_number and _verified(*(_DIGIT_THEN_E.sub(r"\1 ", text) for text in texts))


def split_choice(answer: str) -> tuple[str | None, str]:
    r"""Splits `\textbf{(B)}\ 12` into its letter and value. Any other answer is all value."""
    text = " ".join(_SPACING_OR_BOLD.sub(" ", _FONT.sub(r"\1", _FONT.sub(r"\1", answer))).split())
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
    r"""Returns `evelyn` for `\text{Evelyn}`. Anything but plain words keeps its case."""
    text = _FONT.sub(r"\1", latex).strip()
    return " ".join(text.casefold().split()) if _PLAIN_WORDS.fullmatch(text) else text


def _verified(truth: str, given: str) -> bool:
    import math_verify  # It brings sympy, which plain numbers need not wait for.
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # Its deadline is an alarm signal, which only the main thread may set.
    seconds = _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
    parsed = [math_verify.parse(text, parsing_timeout=seconds) for text in (truth, given)]
    if not math_verify.verify(*parsed, timeout_seconds=seconds):
        return False
    # Its tolerances are absolute, so it takes all tiny values for one. Scale them, and ask again.
    try:
        scales = timeout(seconds)(_orders_of_magnitude)([*parsed[0], *parsed[1]])
    except TimeoutException:
        return False
    widest = max(map(abs, scales), default=0)
    is_equal = widest <= 3 or math_verify.verify(
        *parsed,
        float_rounding=max(6, 3 - min(scales)),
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
            # What a model writes need not have a value.
            with contextlib.suppress(ArithmeticError, TypeError, ValueError, AttributeError):
                size = abs(part.evalf())
                if size.is_Float and size.is_comparable:  # A true 0 may come out as 0.e-125.
                    orders.append(math.floor(sympy.log(size) / math.log(10)))
    return orders
