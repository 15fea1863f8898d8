"""Takes the thinking that opens a reply out of its content."""

import re

from paceline.thinking import HARMONY_ANALYSIS, THINKING_TAGS
from rollout_svc.openai.parsing.holdback import Holdback

# In harmony a reply is several messages, each with a header that names its channel.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_HEADERS = _NEXT_MESSAGE, "<|channel|>commentary<|message|>", THINKING_TAGS[HARMONY_ANALYSIS]
CLOSING_TAGS = THINKING_TAGS | {HARMONY_ANALYSIS: _NEXT_MESSAGE}
"""Each tag that opens thinking, with the text after which a tool call may begin."""

_MARKS = (*THINKING_TAGS, *THINKING_TAGS.values(), *_HEADERS)
_MARK = re.compile(f"({'|'.join(map(re.escape, _MARKS))})")


class ReasoningParser:
    """Drops the tags of the thinking, and the line ends beside them. Later tags are content."""

    def __init__(self, open_tag: str = "") -> None:
        """`open_tag` is the tag with which the prompt has opened the thinking."""
        self._open_tag, self._follows_tag, self._has_content = open_tag, bool(open_tag), False
        self._holdback = Holdback(_MARKS)

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the reasoning and the content that have become certain."""
        reasoning, content = list[str](), list[str]()
        parts = _MARK.split(self._holdback.add(text, is_last))
        for before, mark in zip(parts[::2], [*parts[1::2], ""], strict=True):
            shown = before.lstrip("\n") if self._follows_tag else before
            self._has_content |= not self._open_tag and bool(shown.strip())
            is_tag = self._is_tag(mark)
            shown = shown.rstrip("\n") if is_tag else shown + mark
            (reasoning if self._open_tag else content).append(shown)
            self._follows_tag = is_tag or (self._follows_tag and not shown)
            if is_tag:
                self._open_tag = mark if mark in THINKING_TAGS else ""
        return "".join(reasoning), "".join(content)

    def _is_tag(self, mark: str) -> bool:
        if self._open_tag:
            return mark in (THINKING_TAGS[self._open_tag], CLOSING_TAGS[self._open_tag])
        opens = mark in THINKING_TAGS and not self._has_content
        return opens or mark in (*_HEADERS, HARMONY_ANALYSIS)
