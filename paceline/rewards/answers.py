"""Finds the answer that a text marks as final."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from paceline.thinking import after_thinking

MAX_LENGTH = 2000  # Of an answer that is parsed. Longer ones are compared as text.

_BOX_OPENING = re.compile(r"\\boxed ?\{")
_HEADING = re.compile(r"[*_]*[A-Za-z]{3,}\b.*[ :]|\d+\. +\S")  # "Step 1: Add", "2. Check"


def text_of(completion: Any) -> str:
    """Returns the text of a completion, which for a chat prompt is a list of messages."""
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def replies(
    completions: Sequence[Any],
    truncated: Sequence[bool] | None,
    begins_in_thinking: Sequence[bool] | None,
) -> Iterator[str | None]:
    """Yields what follows each completion's thinking, or None if it never got to an answer."""
    none = [False] * len(completions)
    cases = zip(completions, truncated or none, begins_in_thinking or none, strict=True)
    for completion, is_cut, is_open in cases:
        reply = after_thinking(("<think>" if is_open else "") + text_of(completion))
        # A truncated reply must have marked its answer. More was to come, so #### may be a heading.
        yield None if reply is None or (is_cut and not marked_answer(reply + "\n...")) else reply


def marked_answer(text: str) -> str | None:
    return boxed(text) or tagged(text) or after_hashes(text)


def boxed(text: str) -> str | None:
    r"""Returns what the last `\boxed{}` holds."""
    return next(iter(last_boxes(text, 1)), None)


def last_boxes(text: str, count: int) -> list[str]:
    r"""Returns what the last `count` of `\boxed{}` hold, in order, but for any left open."""
    contents = map(_up_to_closing_brace, _BOX_OPENING.split(text)[1:][-count:])
    return [content for content in contents if content is not None]


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for end, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return text[:end].strip()
    return None


def tagged(text: str) -> str | None:
    """Returns what the last `<answer></answer>` holds."""
    _, opened, rest = text.rpartition("<answer>")
    inside, closed, _ = rest.partition("</answer>")
    return inside.strip() if opened and closed else None


def after_hashes(text: str) -> str | None:
    """Returns the line that follows the last `####`."""
    _, found, rest = text.rpartition("####")
    line = rest.strip().partition("\n")[0].strip()
    is_heading = _HEADING.match(line) and "\n" in rest.strip()  # Markdown uses #### too.
    return line if found and line and not is_heading else None
