"""Follows a run's JSONL file, which grows while it is read, and which a resume cuts back."""

import bisect
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_CHUNK = 1 << 16
_STEP = re.compile(rb'"step": ?(\d{1,18})')


class Records:
    """Gives the whole lines that the file had at the last `refresh`. A missing file is empty."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.size = 0
        """The last whole line ends here."""
        self._last_bytes = b""

    def refresh(self) -> bool:
        """Takes in new lines, and returns whether lines that were there before are gone."""
        with self._open() as file:
            # The size cannot tell, as a resumed run may have written past it again by now.
            file.seek(self.size - len(self._last_bytes))
            was_cut = file.read(len(self._last_bytes)) != self._last_bytes
            size = _end_of_last_line(file)
            start = file.seek(max(size - _CHUNK, 0))
            self.size, self._last_bytes = size, file.read(size - start)
        return was_cut

    def lines(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        """Yields the lines that begin from byte `start` and before `end`, with their offsets."""
        with self._open() as file:
            if start:
                file.seek(start - 1)
                start += len(file.readline()) - 1
            while start < min(end, self.size) and (line := file.readline()):
                yield start, line
                start += len(line)

    def offset_of(self, step: int) -> int:
        """Returns an offset that parts the starts of earlier steps' lines from the rest."""

        def is_reached(offset: int) -> bool:
            found = (_STEP.search(line) for _, line in self.lines(offset, self.size))
            return next((int(match[1]) >= step for match in found if match), True)

        return bisect.bisect_left(range(self.size), True, key=is_reached)

    def _open(self) -> BinaryIO:
        try:
            return self._path.open("rb", buffering=_CHUNK)
        except FileNotFoundError:
            return io.BytesIO()


def _end_of_last_line(file: BinaryIO) -> int:
    for end in range(file.seek(0, io.SEEK_END), 0, -_CHUNK):
        start = file.seek(max(end - _CHUNK, 0))
        if length := file.read(end - start).rfind(b"\n") + 1:
            return start + length
    return 0
