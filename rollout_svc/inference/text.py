"""Decodes tokens to text, at once or incrementally, holding back text that could still change.

Special tokens are part of the text, as many models mark their thinking and tool calls with them.
Only those that frame a sequence are left out: its start, its padding and whatever stops it.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from paceline.thinking import THINKING_TAGS, open_thinking_tag

_FRAMING_ROLES = "bos", "eos", "pad", "unk", "sep", "cls", "mask"
_TAG_TOKENS = 64  # Enough for the longest thinking tag, even at one token a byte.


def decode_completions(tokenizer: Any, ids: list[list[int]]) -> list[str]:
    """Returns the text of each whole completion."""
    framing, stops = _framing_ids(tokenizer), _possible_stop_ids(tokenizer)
    shown = [_without(framing, own[:-1] if own and own[-1] in stops else own) for own in ids]
    # Only `decode_batch` releases the GIL, which the engine's thread needs.
    if tokenizer.is_fast and not tokenizer.clean_up_tokenization_spaces:
        return tokenizer.backend_tokenizer.decode_batch(shown, skip_special_tokens=False)
    return [tokenizer.decode(own) for own in shown]


def ends_in_thinking(tokenizer: Any, prompt: list[int]) -> bool:
    """Returns whether a prompt ends with a tag that opens the model's thinking."""
    return bool(open_thinking_tag(tokenizer.decode(prompt[-_TAG_TOKENS:])))


class Detokenizer:
    """Decodes a token at a time. Unlike `DecodeStream`, it flushes an unfinished last character."""

    def __init__(
        self, tokenizer: Any, before: Sequence[int] = (), stop_ids: Collection[int] = ()
    ) -> None:
        """Some tokenizers drop a text's first space. `before` is the text that this continues."""
        self._tokenizer, self._window = tokenizer, list(before[-4:])
        self._shown = len(self._window)  # How many tokens of the window have been given out.
        self._hidden = _framing_ids(tokenizer) | (_special_tokens(tokenizer).keys() & stop_ids)

    def add(self, token: int, is_last: bool) -> str:
        self._window.append(token)
        old, new = self._decode(self._window[: self._shown]), self._decode(self._window)
        if len(new) <= len(old) or (new.endswith("\ufffd") and not is_last):
            return ""  # A hidden token, or half of a character.
        self._window = self._window[self._shown :]
        self._shown = len(self._window)
        return new[len(old) :]

    def _decode(self, ids: list[int]) -> str:
        shown = _without(self._hidden, ids)
        return self._tokenizer.decode(shown, clean_up_tokenization_spaces=False)


class StopChecker:
    """Passes text through, up to the first stop string or the first text that `until` accepts."""

    def __init__(self, stops: Sequence[str], until: Callable[[str], bool] | None = None) -> None:
        self._stops, self._until, self.is_cut = stops, until, False
        self._held = ""  # Once cut, it begins with the stop string, so nothing more passes.

    def add(self, text: str, is_last: bool = False) -> str:
        self._held += text
        found = [at for stop in self._stops if (at := self._held.find(stop)) >= 0]
        self.is_cut = bool(found) or bool(self._until and self._until(text))
        is_last = is_last or self.is_cut
        whole = len(self._held) if is_last else unambiguous_length(self._held, self._stops)
        end = min(found, default=whole)
        passed, self._held = self._held[:end], self._held[end:]
        return passed


def unambiguous_length(text: str, marks: Sequence[str]) -> int:
    """Returns the length of `text` without an ending that could grow into one of `marks`."""
    ends = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    begun = (at for at in ends if any(mark.startswith(text[at:]) for mark in marks))
    return next(begun, len(text))


def _without(hidden: frozenset[int], ids: Iterable[int]) -> list[int]:
    return list(itertools.filterfalse(hidden.__contains__, ids))


@functools.lru_cache(maxsize=8)
def _special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {index: token.content for index, token in added if token.special}


@functools.lru_cache(maxsize=8)
def _framing_ids(tokenizer: Any) -> frozenset[int]:
    ids = (getattr(tokenizer, f"{role}_token_id") for role in _FRAMING_ROLES)
    return frozenset(index for index in ids if index is not None)


@functools.lru_cache(maxsize=8)
def _possible_stop_ids(tokenizer: Any) -> frozenset[int]:
    """Returns the special tokens that, as a completion's last, are taken to have stopped it.

    A tokenizer does not know all of its model's stop ids. A tag may be last by a cut-off.
    """
    tags = {*THINKING_TAGS, *THINKING_TAGS.values()}
    return frozenset(
        index
        for index, token in _special_tokens(tokenizer).items()
        if token not in tags and not token.startswith(("</", "[/"))
    )
