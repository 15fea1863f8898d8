"""Opens a file as text, however it was saved."""

import codecs
import contextlib
import gzip
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from paceline.errors import PacelineError

log = logging.getLogger(__name__)

MAX_ROW_BYTES = 16 << 20
OVER_LIMIT = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB"

_BOMS = {  # UTF-32's begins like UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzip else path.open("rb")  # type: ignore[return-value]


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Every kind of line ending reads as a newline."""
    encoding = encoding or _detect(path)
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with io.TextIOWrapper(open_bytes(path), encoding) as file:  # type: ignore[type-var]
        try:
            yield file
        except UnicodeError:
            raise _not_text(path, _first_bad_line(path, encoding), encoding) from None


def _detect(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(256)
    if encoding := next((name for bom, name in _BOMS.items() if head.startswith(bom)), None):
        return encoding
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    has_utf8, first_other = False, 0
    with open_bytes(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), b""), 1):
            if len(line) == MAX_ROW_BYTES:  # The reader refuses it, or it is one long JSON array.
                break
            if not line.isascii():
                try:
                    has_utf8 |= bool(line.decode())
                except UnicodeDecodeError:
                    first_other = first_other or number
    if not first_other or has_utf8:  # A mixed file fails at its first bad line.
        return "utf-8"
    log.warning(
        "%s:%d is not UTF-8, so the file is read as Windows-1252. If it is not, set data.encoding",
        path,
        first_other,
    )
    return "cp1252"


def _first_bad_line(path: Path, encoding: str) -> int:
    with io.TextIOWrapper(open_bytes(path), encoding, errors="replace") as file:  # type: ignore[type-var]
        lines = enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1)
        with contextlib.suppress(UnicodeError):
            return next((number for number, line in lines if "\ufffd" in line), 1)
    return 1


def _not_text(path: Path, line: int, encoding: str) -> PacelineError:
    return PacelineError(
        f"{path}:{line}: not {encoding.removesuffix('-sig')} text: "
        "save the whole file as UTF-8, or set data.encoding"
    )
