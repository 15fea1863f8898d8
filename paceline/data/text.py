"""Reads a file as text, a block at a time."""

import codecs
import gzip
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import webencodings

from paceline.data.limits import MAX_ROW_BYTES, OVER_LIMIT
from paceline.errors import LineError

BLOCK_SIZE = 1 << 20

# Bad bytes become a null, whose line is easy to find. No text holds one of its own, but UTF-16
# that is taken for UTF-8 is full of them.
_AS_NULL = "paceline.null"
codecs.register_error(_AS_NULL, lambda error: ("\0", error.end))  # type: ignore[attr-defined]


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")  # type: ignore[return-value]


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    """Yields blocks of text, in which every kind of line ending is a newline.

    A byte order mark decides the encoding. Without one it is `encoding`, or else UTF-8.
    """
    codec, line = codecs.lookup(encoding or "utf-8"), 1
    decoder = (
        codec.incrementaldecoder(_AS_NULL)
        if codec.name.startswith("utf-32")  # The web has none, and takes its mark for UTF-16's.
        else webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), _AS_NULL)
    )
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    with open_bytes(path) as file:
        for block in itertools.chain(iter(lambda: file.read(BLOCK_SIZE), b""), [b""]):
            try:
                text = newlines.decode(block, final=not block)
            except UnicodeError:  # Python's "utf-16" calls no handler for a missing mark.
                raise LineError(line, _not_text(encoding)) from None
            if "\0" in text:
                raise LineError(line + text.count("\n", 0, text.index("\0")), _not_text(encoding))
            line += text.count("\n")
            if text:
                yield text


def split_lines(blocks: Iterable[str]) -> Iterator[str]:
    """Yields each line with its newline. Raises LineError at one that is over a row's limit."""
    number, rest = 1, ""
    for block in blocks:
        *lines, rest = (rest + block).split("\n")
        yield from (line + "\n" for line in lines)
        number += len(lines)
        if len(rest) > MAX_ROW_BYTES:
            raise LineError(number, OVER_LIMIT)
    if rest:
        yield rest


def _not_text(encoding: str | None) -> str:
    if encoding:
        return f"not {encoding} text: save the file as UTF-8, or correct data.encoding"
    return (
        "not UTF-8 text: save the file as UTF-8. To train or evaluate on it as it is, add its "
        "encoding, such as data.encoding=windows-1252 (Western), windows-1251 (Cyrillic), "
        "windows-1253 (Greek) or utf-16-le"
    )
