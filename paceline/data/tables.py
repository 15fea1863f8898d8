"""Reads CSV and TSV. A cell stays text, as typed, unless it lists a chat, tools or answers."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from paceline.data.columns import Columns, folded
from paceline.data.limits import MAX_ROW_BYTES, OVER_LIMIT
from paceline.data.text import split_lines
from paceline.errors import LineError

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
_TOTALS = ("total", "totals", "subtotal", "grand total")
_IS_TOTALS = "this looks like a row of totals: delete it"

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


def read_table(blocks: Iterator[str], columns: Columns, usual: str) -> Iterator[tuple[int, Any]]:
    """Yields each row with its first line. `usual` is the delimiter if the header shows none."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = split_lines(blocks)
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not "".join(head).strip():
        return
    start, delimiter = _find_header(head, columns, usual)
    records = _records(itertools.chain(head[start:], lines), delimiter, start)
    header = [name.strip() for name in next(records)[1]]
    named = [(index, name) for index, name in enumerate(header) if name]
    if len({name for _, name in named}) < len(named):
        repeated = next(name for _, name in named if header.count(name) > 1)
        raise LineError(start + 1, f"the column {repeated!r} is there twice")
    width, totals_at = named[-1][0] + 1, None
    for line, cells in records:
        if cells[0].strip("\ufeff ") == header[0] and [c.strip() for c in cells[1:]] == header[1:]:
            continue  # Joined files repeat their header.
        if len(cells) < width or "".join(cells[width:]).strip():
            cause = f"the header has {width} cells and this row {len(cells)}"
            hint = f": put quotes around a cell that holds {delimiter!r}"
            raise LineError(line, cause + hint if len(cells) > width else cause)
        totals_at = line if cells[0].strip(" :").casefold() in _TOTALS else None
        if totals_at and "" in cells[:width]:
            raise LineError(line, _IS_TOTALS)
        record = {name: _cell_value(name, cells[index]) for index, name in named}
        try:
            _check_number(columns.answer(record), delimiter)
        except ValueError as error:
            raise LineError(line, str(error)) from None
        yield line, record
    if totals_at:  # Further up, a full row may just as well ask about the word "total".
        raise LineError(totals_at, _IS_TOTALS)


def _find_header(head: list[str], columns: Columns, usual: str) -> tuple[int, str]:
    """Returns the line that names the most known columns, with the delimiter that splits it."""

    def known(candidate: tuple[int, str]) -> int:
        index, delimiter = candidate
        with contextlib.suppress(csv.Error):
            reader = csv.reader([head[index]], delimiter=delimiter, skipinitialspace=True)
            return columns.known(next(reader))
        return 0

    best = max(itertools.product(range(len(head)), usual + DELIMITERS), key=known)
    if not known(best):
        first = next(number for number, line in enumerate(head, 1) if line.strip())
        raise LineError(first, f"no header: {columns.expected}")
    return best


def _records(lines: Iterable[str], delimiter: str, before: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = before + 1
    try:
        for cells in reader:
            if "".join(cells).strip().strip("\x1a"):
                yield start, cells
            start = before + reader.line_num + 1
    except csv.Error as error:
        cause = OVER_LIMIT if "limit" in str(error) else f"a quote is out of place ({error})"
        raise LineError(start, cause) from None


def _cell_value(column: str, text: str) -> Any:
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


def _check_number(answer: Any, delimiter: str) -> None:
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
