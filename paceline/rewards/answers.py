"""Finds the answer that a text marks as final."""

import re
from typing import Any


def text_of(completion: Any) -> str:
    """For a chat prompt, a completion is a list of messages."""
    return completion if isinstance(completion, str) else completion[-1]["content"]


def marked_answer(text: str) -> str | None:
    return boxed(text) or tagged(text) or after_hashes(text)


def boxed(text: str) -> str | None:
    r"""What the last `\boxed{}` holds."""
    _, found, rest = text.rpartition(r"\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:end].strip()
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
