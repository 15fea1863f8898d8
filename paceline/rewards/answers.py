"""Finds the answer that a text marks as final."""

import re
from collections.abc import Sequence
from typing import Any

from paceline.thinking import after_thinking


def text_of(completion: Any) -> str:
    """For a chat prompt, a completion is a list of messages."""
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def replies(
    completions: Sequence[Any], begins_in_thinking: Sequence[bool] | None = None
) -> list[str | None]:
    """Returns what follows each completion's thinking, or None where that never closes."""
    begun = begins_in_thinking or [False] * len(completions)
    return [
        after_thinking(("<think>" if is_open else "") + text_of(completion))
        for completion, is_open in zip(completions, begun, strict=True)
    ]


def marked_answer(text: str) -> str | None:
    return boxed(text) or tagged(text) or after_hashes(text)


def marks_answer_before_cut(text: str) -> bool:
    """Returns whether a text that ran out of tokens had marked an answer by then."""
    return bool(marked_answer(text + "\n..."))  # More was to come, so its end may be a heading.


def boxed(text: str) -> str | None:
    r"""What the last `\boxed{}` holds."""
    return next(iter(last_boxes(text, 1)), None)


def last_boxes(text: str, count: int) -> list[str]:
    r"""Returns what the last `count` of `\boxed{}` hold, in order, but for any left open."""
    contents = map(_up_to_closing_brace, re.split(r"\\boxed ?\{", text)[1:][-count:])
    return [content for content in contents if content is not None]


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for end, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return text[:end].strip()
    return None


def tagged(text: str) -> str | None:
    """What the last `<answer></answer>` holds."""
    _, opened, rest = text.rpartition("<answer>")
    inside, closed, _ = rest.partition("</answer>")
    return inside.strip() if opened and closed else None


def after_hashes(text: str) -> str | None:
    """The line that follows the last `####`."""
    _, found, rest = text.rpartition("####")
    line = rest.strip().partition("\n")[0].strip()
    # Markdown headings start with #### too.
    is_heading = re.match(r"[*_]*[A-Za-z]{3,}\b.*[ :]|\d+\. +\S", line) and "\n" in rest.strip()
    return line if found and line and not is_heading else None
