"""Cuts a stream of text only where no mark is cut in two."""

import functools


class Holdback:
    """Holds back the end of a stream while that is space, or could grow into a mark."""

    def __init__(self, marks: tuple[str, ...]) -> None:
        self._prefixes, self._longest = _prefixes(marks), max(map(len, marks))
        self._space, self._tail = list[str](), ""

    def add(self, text: str, is_last: bool) -> str:
        text = self._tail + text
        if is_last:
            return "".join(self._space) + text
        ends = range(max(0, len(text) - self._longest), len(text))
        cut = next((at for at in ends if text[at:] in self._prefixes), len(text))
        passed, self._tail = text[:cut].rstrip(), text[cut:]
        space = text[len(passed) : cut]
        if passed:
            passed, self._space = "".join(self._space) + passed, []
        self._space.append(space)
        return passed


@functools.cache
def _prefixes(marks: tuple[str, ...]) -> frozenset[str]:
    return frozenset(mark[:end] for mark in marks for end in range(1, len(mark)))
