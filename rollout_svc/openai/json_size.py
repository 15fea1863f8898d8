"""Bounds what JSON will cost before it is parsed: a few bytes can stand for a large object."""

import itertools
from collections.abc import Iterable

from paceline.errors import PacelineError

MAX_VALUES = 1 << 17
MAX_TOKEN_IDS = 1 << 20
MAX_DEPTH = 64

_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))
_NOT_BRACKETS = bytes(set(range(256)) - _DEPTH_CHANGE.keys())


def check_size(documents: Iterable[bytes], max_items: int = MAX_VALUES) -> None:
    """Raises if the documents together hold too many values, or if one is nested too deeply."""
    too_many = PacelineError(f"the request has over {MAX_VALUES:,} strings, lists and objects")
    values = commas = 0
    for document in documents:
        unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
        values += unescaped.count(b'"') // 2
        if values > MAX_VALUES:
            raise too_many
        structure = b"".join(unescaped.split(b'"')[::2])
        brackets = structure.translate(None, _NOT_BRACKETS)
        values += len(brackets) // 2
        commas += structure.count(b",")
        if values > MAX_VALUES:
            raise too_many
        if commas > max_items:
            raise PacelineError(
                f"the request has over {max_items:,} items in its lists and objects"
            )
        depths = itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=0)
        if max(depths) > MAX_DEPTH:
            raise PacelineError(f"Invalid JSON: it is nested over {MAX_DEPTH} levels deep")
