"""Defines the settings of the data."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from paceline.config.base import Name, Section, checked

HUB_PREFIX = "hf:"
PLACEHOLDER = re.compile(r"\{\{ *([^\W\d][\w -]*?) *\}\}")  # "{{prompt}}", "{{ final answer }}"


def _checked_encoding(encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"{encoding!r} is no text encoding") from None
    return encoding


def _checked_sources(sources: Any) -> str | tuple[str, ...]:
    items = sources if isinstance(sources, list | tuple) else [sources]
    if not items or not all(isinstance(item, str | Path) and item != "" for item in items):
        raise ValueError("expected a file, or a list of files")
    return tuple(map(str, items)) if items is sources else str(sources)


def listed(sources: str | tuple[str, ...]) -> tuple[str, ...]:
    return (sources,) if isinstance(sources, str) else sources


Sources = Annotated[str | tuple[str, ...], BeforeValidator(_checked_sources)]
_NO_PLACEHOLDER = "it needs a placeholder, such as {{{{prompt}}}}"  # Doubled for `str.format`.
Template = Annotated[str, checked(PLACEHOLDER.search, _NO_PLACEHOLDER)]


class DataConfig(Section):
    train: Sources | None = None
    """The prompts to train on: a file, a pattern, `hf:owner/name[:subset][@split]`, or a list.
    Default: none, so set it here or in each environment."""
    eval: Sources | None = None
    """Held-out prompts, scored before the first step and after the last."""
    prompt_column: Name | None = None
    """Default: the first of `prompt`, `question`, `problem` and `messages`, in any case."""
    answer_column: Name | None = None
    """Default: verl's `reward_model.ground_truth`, or the first of `answer`, `final_answer`,
    `ground_truth` and `solution`."""
    template: Template | None = None
    """Builds the prompt. `{{prompt}}` and any other `{{column}}` stand for the row's values."""
    encoding: Annotated[str, AfterValidator(_checked_encoding)] | None = None
    """Of text files that have no byte order mark, such as `windows-1251`. Default: UTF-8."""
    system_prompt: Name | None = None
    """Put before every prompt that has no system message."""
    chat: bool | None = None
    """Whether a plain prompt becomes a user message. Default: yes, if there is a chat template."""
    shuffle: bool = True
    """Take each epoch in a new seeded order."""
    drop_solved_at: float | None = None
    """A prompt whose group's mean reward reaches this is left out of later epochs."""
