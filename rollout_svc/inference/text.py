"""From tokens to text: all at once, or as they arrive and held back wherever it could change."""

from collections.abc import Sequence
from typing import Any


def whole_texts(tokenizer: Any, ids: list[list[int]]) -> list[str]:
    """Only Rust's batch call lets go of the interpreter, which the engine's thread is bound by."""
    if tokenizer.is_fast and not tokenizer.clean_up_tokenization_spaces:
        return tokenizer.backend_tokenizer.decode_batch(ids, skip_special_tokens=True)
    return [tokenizer.decode(own, skip_special_tokens=True) for own in ids]


class Detokenizer:
    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        """Some tokenizers drop a text's first space. `before` is the text that this continues."""
        self._tokenizer, self._window = tokenizer, list(before[-4:])
        self._shown = len(self._window)  # How many tokens of the window have been given out.

    def add(self, token: int, is_last: bool) -> str:
        self._window.append(token)
        old, new = self._decode(self._window[: self._shown]), self._decode(self._window)
        if len(new) <= len(old) or (new.endswith("\ufffd") and not is_last):
            return ""  # A special token, or half of a character.
        self._window = self._window[self._shown :]
        self._shown = len(self._window)
        return new[len(old) :]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


class Cutter:
    """Passes text through, up to the first of some strings."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks, self.is_cut = marks, False
        self.rest = ""
        """What is held back. Once cut, the mark and all after it."""

    def add(self, text: str, is_last: bool = False) -> str:
        self.rest += text
        if self.is_cut:
            return ""
        found = [at for mark in self._marks if (at := self.rest.find(mark)) >= 0]
        self.is_cut = bool(found)
        end = min(found) if found else len(self.rest) if is_last else self._unambiguous()
        passed, self.rest = self.rest[:end], self.rest[end:]
        return passed

    def _unambiguous(self) -> int:
        ends = range(max(0, len(self.rest) - max(map(len, self._marks), default=0)), len(self.rest))
        begun = (at for at in ends if any(mark.startswith(self.rest[at:]) for mark in self._marks))
        return next(begun, len(self.rest))
