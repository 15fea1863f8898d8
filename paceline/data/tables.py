"""Reads CSV and TSV. Every cell stays text, as it was typed."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from paceline.data.cells import cell_value, check_number
from paceline.data.columns import Columns
from paceline.data.limits import MAX_ROW_BYTES, OVER_LIMIT
from paceline.data.text import split_lines
from paceline.errors import LineError

DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
_TOTALS = ("total", "totals", "subtotal", "grand total")
_IS_TOTALS = "this looks like a row of totals: delete it"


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
        record = {name: cell_value(name, cells[index]) for index, name in named}
        try:
            check_number(columns.answer(record), delimiter)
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
