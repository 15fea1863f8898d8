"""Finds the answer that a text states in words, as in "The answer is 18"."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.rewards.equivalence import MAX_LENGTH

_MOST_STATEMENTS = 8
_OPENING = re.compile(
    r"(?:^A:|\b(?P<final>final )?answer(?: to (?:the|this|your) (?:question|problem))?\*{0,2}"
    r"(?:(?P<verb> (?:is|(?:would|should|must|will) be)\b):?| ?[:=]|(?(final):?$|(?!))))"
    r"[*\s]{0,20}(?:(?:therefore|thus|about|approximately|exactly|equal to|simply|just),? )?",
    re.IGNORECASE | re.MULTILINE,
)
# A dollar sign closes math only after no space and before no digit, so prices stay prose.
_MATH = re.compile(
    r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|\$(?:[^$\n]*[^\s$]\$(?!\d)| [^$\n]+ \$(?!\d))|\{[^{}]*\}",
    re.DOTALL,
)
_SENTENCE_END = re.compile(r"\n|[.?](?=\**(?:\s|$))|(?<![\d\\)])!")
# A word starts prose, unless it joins two values or is a unit within a sum: 9 eggs * 2 = 18.
_PROSE = re.compile(
    r"(?:^|(?<![-+=*/^\s])\s+|(?<=\*\*)\s+)\(?(?!(?:and|or) [^a-z]|(?:and|or) [a-z] ?=)"
    r"(?:[^\W\d_]{2,}(?![(\w^]| [-+*/\u00d7] .{0,80}=| =)|[aI] [a-z]{2})"
    r"|;|\s\u2013\s|\u2014"
)


@dataclass(frozen=True)
class Statement:
    sentence: str
    """From the words that announce the answer to the end of their sentence."""
    value: str
    """The math with which `sentence` starts. It is empty if that starts with a word."""
    is_firm: bool
    """False after a label such as "Answer:", which may as well open a whole worked solution."""


def statements(text: str) -> Iterator[Statement]:
    """Yields a text's statements of its answer, from the last one back."""
    for opening in reversed(list(_OPENING.finditer(text))[-_MOST_STATEMENTS:]):
        rest = text[opening.end() : opening.end() + MAX_LENGTH]
        if "\n" in opening[0] and re.match(r"1[.)] +\S", rest):
            continue  # A numbered list of steps follows.
        masked = _MATH.sub(lambda math: "0" * len(math[0]), rest)
        end = _start_of(_SENTENCE_END, masked)
        sentence, value = (
            rest[:stop].replace("**", "").strip().rstrip(",:")
            for stop in (end, _start_of(_PROSE, masked[:end]))
        )
        is_working = opening[0].startswith("A:") and value != sentence and rest[end:].strip(".\n ")
        if sentence and not is_working:
            yield Statement(sentence, value, bool(opening["verb"] or opening["final"]))


def _start_of(pattern: re.Pattern[str], text: str) -> int:
    return found.start() if (found := pattern.search(text)) else len(text)
