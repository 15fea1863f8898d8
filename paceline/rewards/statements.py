"""Finds the answer that a text states in words, as in "The answer is 18"."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.rewards.answers import MAX_LENGTH

_MAX_STATEMENTS = 8

_ANSWER = r"\b(?P<final>final )?answer(?: to (?:the|this|your) (?:question|problem))?\*{0,2}"
_VERB = r"(?P<verb> (?:is|(?:would|should|must|will) be)\b):?"
_LABEL_END = r" ?[:=]|(?(final):?$|(?!))"  # "Final answer" needs no colon at the end of a line.
_FILLER = r"[*\s]{0,20}(?:(?:therefore|thus|about|approximately|exactly|equal to|simply|just),? )?"
# "A: ", "**Answer**: ", "final answer would be about "
_OPENING = re.compile(rf"(?:^A:|{_ANSWER}(?:{_VERB}|{_LABEL_END})){_FILLER}", re.I | re.M)
_NUMBERED_STEPS = re.compile(r"1[.)] +\S")  # "1. First"

_INLINE_MATH = r"\$(?:[^$\n]*[^\s$]\$(?!\d)| [^$\n]+ \$(?!\d))"  # "$x$", but not "$5 or $6"
_MATH = re.compile(rf"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|{_INLINE_MATH}|\{{[^{{}}]*\}}", re.S)
_SENTENCE_END = re.compile(r"\n|[.?](?=\**(?:\s|$))|(?<![\d\\)])!")  # Not in "1.5" or "5!".

_GAP = r"(?:^|(?<![-+=*/^\s])\s+|(?<=\*\*)\s+)\(?"  # The space in "18 eggs", but not in "2 + ab".
_CONJUNCTION = r"(?:and|or) [^a-z]|(?:and|or) [a-z] ?="  # "and 4", "or x = 2"
# "eggs" or "a dozen", but no function or unit within a sum: "sin(x)", "9 eggs * 2 = 18".
_WORD = r"[^\W\d_]{2,}(?![(\w^]| [-+*/\u00d7] .{0,80}=| =)|[aI] [a-z]{2}"
_PROSE_START = re.compile(rf"{_GAP}(?!{_CONJUNCTION})(?:{_WORD})|;|\s\u2013\s|\u2014")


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
    for opening in reversed(list(_OPENING.finditer(text))[-_MAX_STATEMENTS:]):
        rest = text[opening.end() : opening.end() + MAX_LENGTH]
        if "\n" in opening[0] and _NUMBERED_STEPS.match(rest):
            continue
        masked = _MATH.sub(lambda math: "0" * len(math[0]), rest)
        end = _start_of(_SENTENCE_END, masked)
        sentence = _trimmed(rest[:end])
        value = _trimmed(rest[: _start_of(_PROSE_START, masked[:end])])
        is_working = opening[0].startswith("A:") and value != sentence and rest[end:].strip(".\n ")
        if sentence and not is_working:
            yield Statement(sentence, value, bool(opening["verb"] or opening["final"]))


def _trimmed(text: str) -> str:
    return text.replace("**", "").strip().rstrip(",:")


def _start_of(pattern: re.Pattern[str], text: str) -> int:
    return found.start() if (found := pattern.search(text)) else len(text)
