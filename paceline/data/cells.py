"""Reads the lists that a table's cell holds as text, and refuses ambiguous numbers."""

import ast
import contextlib
import json
import re
from typing import Any

from paceline.data.columns import folded

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+["]"""  # 'it\'s', "a"
# NumPy, and so `Dataset.to_csv`, puts no commas between items: ['a' 'b']. Group 2 is such a gap.
_ITEM_END = re.compile(rf"""({_QUOTED}|\}})(\s+(?=['"{{]))?|['"].*""", re.S)
_AMOUNT = re.compile(  # "-€1.234,5e3 kg"
    r"(?P<sign>[-+\u2212]?)[$€£]? ?(?P<number>\d[\d.,'\s]{0,40}(?<=\d))"
    r"(?P<exponent>(?:[eE][-+]?\d+)?)[^\d,]{0,12}"
)
_DECIMAL_COMMA = re.compile(r"(?:\d+|\d{1,3}(?:[.'\s]\d{3})+),\d+")  # "3,5", "1.234,5"
_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2},\d{3}")  # "1,234"
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+")  # "1.234.567"


def cell_value(column: str, text: str) -> Any:
    """Returns the chat, the tools or the final answers that a cell lists, or else its text."""
    if not text.startswith("["):
        return text
    if folded(column) == "final_answer":
        items = _parse_list(text)
        return items if items is not None and all(isinstance(i, str) for i in items) else text
    if folded(column) == "tools":
        return _parse_list(text) or text
    if text[1:20].lstrip().startswith("{") and "role" in text:
        items = _parse_list(text)
        return items if items and all(isinstance(m, dict) and "role" in m for m in items) else text
    return text


def check_number(answer: Any, delimiter: str) -> None:
    """Raises ValueError for an answer that means different numbers in different countries.

    Spreadsheets separate cells by semicolons where the comma is the decimal mark, and by tabs
    everywhere.
    """
    if delimiter == "," or not isinstance(answer, str) or not (amount := _AMOUNT.fullmatch(answer)):
        return
    sign, number, exponent = amount.groups()
    if _DECIMAL_COMMA.fullmatch(number) and not _COMMA_GROUPS.fullmatch(number):
        whole, _, fraction = number.rpartition(",")
        raise ValueError(
            f"the answer {answer!r} may have a decimal comma or be a list: write "
            f"{sign}{_digits(whole)}.{fraction}{exponent} for the number, "
            f"or {answer.replace(',', ', ')!r} for the list"
        )
    if delimiter == ";" and (_COMMA_GROUPS.fullmatch(number) or _POINT_GROUPS.fullmatch(number)):
        decimal = f"{sign}{number.replace(',', '.')}0{exponent}"
        raise ValueError(
            f"between semicolons, the answer {answer!r} is ambiguous: "
            f"write {sign}{_digits(number)}{exponent}"
            + (f", or {decimal}" if decimal.count(".") == 1 else "")
        )


def _digits(number: str) -> str:
    return re.sub(r"\D", "", number)


def _parse_list(text: str) -> list[Any] | None:
    """Returns the list that a text spells, as JSON or as the Python literal that pandas writes."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        items = ast.literal_eval(_ITEM_END.sub(lambda m: f"{m[1]}," if m[2] else m[0], text))
        return items if isinstance(items, list) else None
    return None
