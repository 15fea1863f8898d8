"""Reads plain numbers exactly, in all their usual spellings."""

import re
from fractions import Fraction

_E_NOTATION = r"[eE](?P<e>[-+\u2212]?\d{1,4})(?!\d)"  # "e-3"
_TIMES_TEN = r" ?(?:\\times|\\cdot|[x*\u00d7\u00b7]) ?10\^"  # " \times 10^"
_POWER = r"(?P<brace>[{(])?(?P<power>[-+\u2212]?\d{1,4})(?(brace)[})]|(?!\d))"  # "8", "{-3}"
_EXPONENT = f"{_E_NOTATION}|{_TIMES_TEN}{_POWER}"
_SIGN = r"(?P<sign>(?<![\w)\]])[-\u2212\u2013])"  # "-3", but not the subtraction in "5-3"
_GROUPED = r"\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)(?:\.\d+)?"  # "1,000.5", "1{,}000"
_UNGROUPED = r"\d+(?:\.\d+|/[1-9]\d*(?!\.?\d))?|(?<![\w.])\.\d+"  # "12", "1.5", "3/4", ".5"
NUMBER = re.compile(rf"{_SIGN}?(?:\\?\$)?(?P<digits>{_GROUPED}|{_UNGROUPED})(?:{_EXPONENT})?")
_SCIENTIFIC = re.compile(rf"(?<![\w.^])(?P<whole>\d+)(?:\.(?P<decimals>\d+))?(?:{_EXPONENT})")
_MAX_DIGITS = 1000


def are_equal_numbers(given: re.Match[str], expected: re.Match[str]) -> bool:
    """Returns whether two matches of `NUMBER` have exactly the same value."""
    if max(len(given[0]), len(expected[0])) >= _MAX_DIGITS:
        return given[0] == expected[0]
    return _value(given) == _value(expected)


def with_exact_powers(latex: str) -> str:
    r"""Returns LaTeX with `2.5e8` as `25 \cdot 10^{7}`, which has no decimal to be rounded."""

    def exact(number: re.Match[str]) -> str:
        decimals = number["decimals"] or ""
        digits = (number["whole"] + decimals).lstrip("0") or "0"
        power = rf"{digits} \cdot 10^{{{_exponent(number) - len(decimals)}}}"
        return f"({power})" if latex[: number.start()].rstrip().endswith("/") else power

    return _SCIENTIFIC.sub(exact, latex)


def _value(number: re.Match[str]) -> Fraction:
    size = Fraction(re.sub(r"[^\d./]", "", number["digits"])) * Fraction(10) ** _exponent(number)
    return -size if number["sign"] else size


def _exponent(number: re.Match[str]) -> int:
    return int((number["e"] or number["power"] or "0").replace("\u2212", "-"))
