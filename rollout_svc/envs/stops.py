"""Finds stop strings in sampled tokens, on the engine's thread."""

import functools
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StopFinder:
    """Decodes only at the few tokens that could complete a stop string, and only their tail."""

    tokenizer: Any
    stops: tuple[str, ...]

    def __call__(self, tokens: list[int], start: int) -> int:
        """Returns the length at which a token from `start` on completes a stop string, or 0."""
        last_characters, tail = self._needs
        for end in range(start + 1, len(tokens) + 1):
            if not last_characters.isdisjoint(_characters(self.tokenizer, tokens[end - 1])):
                text = _decode(self.tokenizer, tokens[max(0, end - tail) : end])
                if any(stop in text for stop in self.stops):
                    return end
        return 0

    @functools.cached_property
    def _needs(self) -> tuple[set[str], int]:
        """These are the characters that may end a stop string, and the tokens that may hold it."""
        # A token with a part of a character shows U+FFFD. The first token may lose its space.
        most_bytes = max(len(stop.encode()) for stop in self.stops)
        return {stop[-1] for stop in self.stops} | {"\ufffd"}, most_bytes + 1


@functools.lru_cache(1 << 18)
def _characters(tokenizer: Any, token: int) -> str:
    """Decodes the token twice over, as some tokenizers drop a text's first space."""
    return _decode(tokenizer, [token]) + _decode(tokenizer, [token, token])


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
