"""Reads JSON Lines and JSON arrays, one value at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from paceline.data.limits import MAX_ROW_BYTES, OVER_LIMIT, TOO_DEEP
from paceline.data.text import BLOCK_SIZE
from paceline.errors import LineError

_WRAPPER_KEYS = {"data", "meta", "metadata", "schema", "version"}
_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # Joined files have BOMs inside; DOS ends one with Ctrl-Z.


def read_json(blocks: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """Yields each row, with the line on which it starts."""
    text = _Cursor(blocks)
    while first := text.peek():
        if first != "[":
            line = text.line
            yield from ((line, row) for row in _unwrapped(text.value()))
            continue
        text.skip()
        while text.peek() != "]":
            yield text.line, text.value()
            if text.peek() == ",":
                text.skip()
            elif text.peek() != "]":
                raise LineError(text.line, "not valid JSON: expected , or ] after a row")
        text.skip()


def _unwrapped(value: Any) -> list[Any]:
    """Returns the rows in a value, as many exports put theirs into {"data": [...]}."""
    is_wrapper = isinstance(value, dict) and value.keys() <= _WRAPPER_KEYS
    return value["data"] if is_wrapper and isinstance(value.get("data"), list) else [value]


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):  # JSON would silently keep the last.
        names = [name for name, _ in pairs]
        repeated = next(a for a, b in zip(names, [*fields, None], strict=False) if a != b)
        raise ValueError(f"the field {repeated!r} is there twice")
    return fields


class _Cursor:
    """Holds a window of the file that grows only as far as one row needs."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._text, self._at = blocks, "", 0
        self._decode = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode
        self.line = 1

    def peek(self) -> str:
        """Returns the next character that is not blank, or "" at the end."""
        while True:
            self._move(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read(BLOCK_SIZE):
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                held = len(self._text) - self._at
                may_go_on = "Unterminated" in error.msg or error.pos > len(self._text) - 16
                if may_go_on and held > MAX_ROW_BYTES:
                    raise LineError(self.line, OVER_LIMIT) from None
                if not may_go_on or not self._read(max(held, BLOCK_SIZE)):
                    raise LineError(self.line, self._explain(error)) from None
            except RecursionError:
                raise LineError(self.line, TOO_DEEP) from None
            except ValueError as error:
                raise LineError(self.line, str(error)) from None
            else:
                self._move(end)
                return value

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._at, error.pos)
        position = f"column {error.colno}" if line == self.line else f"line {line}"
        return f"not valid JSON: {error.msg.removesuffix(' at')} at {position}"

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self, size: int) -> bool:
        more = ""
        while len(more) < size and (block := next(self._blocks, "")):
            more += block
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
