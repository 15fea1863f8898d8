"""Finds the prompt and the answer in a record, whatever their columns are called."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import Any

from paceline.config.data import PLACEHOLDER, DataConfig
from paceline.data.chats import checked_message, checked_tools

Row = dict[str, Any]

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "solution")


@functools.lru_cache(1024)
def folded(name: str) -> str:
    """Returns a column's name in the form in which names are compared."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


class Sparse(str):
    """Names a column that a file's rows may lack, if not all do. The reward skips those rows."""

    def check(self, row: Row) -> None:
        """Raises ValueError if the reward could not use the row's value."""


class Columns:
    """Turns records into rows that have a `prompt`, and an `answer` if there is one."""

    def __init__(self, settings: DataConfig, required: Collection[str]) -> None:
        """`required` are the columns that the reward cannot do without."""
        self._settings, self._required = settings, required
        self._prompts = (settings.prompt_column,) if settings.prompt_column else PROMPT_COLUMNS
        self._answers = (settings.answer_column,) if settings.answer_column else ANSWER_COLUMNS
        self._placeholders = PLACEHOLDER.findall(settings.template or "")
        self._needs_prompt = not settings.template or "prompt" in self._placeholders
        self._found = functools.lru_cache(1024)(self._find)

    @property
    def expected(self) -> str:
        if not self._needs_prompt:
            return f"data.template needs the columns {', '.join(self._placeholders)}"
        if self._settings.prompt_column:
            return f"expected the column {self._settings.prompt_column!r} (data.prompt_column)"
        return f"expected a column named {', '.join(PROMPT_COLUMNS)}, or set data.prompt_column"

    def known(self, names: Iterable[str]) -> int:
        """Returns how many of these names mean something, or 0 if none could give a prompt."""
        present = set(map(folded, names))
        prompts = set(map(folded, self._prompts if self._needs_prompt else self._placeholders))
        known = prompts | set(map(folded, [*self._answers, *self._required]))
        return len(present & known) if present & prompts else 0

    def row(self, record: Any, in_file: bool = False) -> Row:
        """Returns the record as a row that starts with `prompt` and `answer`. Raises ValueError."""
        if not isinstance(record, dict):
            raise ValueError(f"expected an object with a prompt, not {record!r:.40}")
        prompts, _, aliases = self._found(tuple(record))
        column = next((name for name in prompts if record[name] is not None), None)
        if column is None and self._needs_prompt:
            if prompts:
                raise ValueError(f"{prompts[0]} is empty")
            has = ", ".join(f"{name:.40}" for name in list(record)[:20]) or "nothing"
            raise ValueError(f"{self.expected}; it has {has}")
        row = {"prompt": None, "answer": None, **record}
        row["prompt"] = _checked_prompt(column, record[column]) if column else ""
        row["answer"] = self.answer(record)
        if column and folded(column) == "messages":
            _take_reply_as_answer(row)
        for name, alias in aliases.items():
            row[name] = record[alias]
        if row["answer"] is None:
            del row["answer"]
        for name in *self._required, *self._placeholders:
            if name not in row and not (in_file and isinstance(name, Sparse)):
                user = "the reward" if name in self._required else "data.template"
                raise ValueError(f"the field {name!r} is missing, and {user} needs it")
            if name in row and isinstance(name, Sparse):
                name.check(row)
        if self._settings.template:
            row["prompt"] = self._templated(self._settings.template, row)
        if "tools" in row:
            row["tools"] = checked_tools(row["tools"])
        return row

    def answer(self, record: Row) -> Any:
        """Returns the first of a record's answers that is not blank, or None."""
        names = self._found(tuple(record))[1]
        # Elsewhere, an empty list may be the very answer.
        values = [record[n] for n in names if record[n] != [] or folded(n) != "final_answer"]
        verl = record.get("reward_model")
        if isinstance(verl, dict) and not self._settings.answer_column:
            values.insert(0, verl.get("ground_truth"))
        for value in values:
            value = value.strip() if isinstance(value, str) else value
            if value is not None and value != "" and value == value:  # NaN is pandas' blank.
                return value
        return None

    def _find(self, names: tuple[str, ...]) -> tuple[list[str], list[str], dict[str, str]]:
        """Returns a record's own names for the prompt, the answer and other wanted columns."""

        def own(wanted: str) -> list[str]:
            if wanted in names:
                return [wanted]
            alike = [name for name in names if folded(name) == folded(wanted)]
            if len(alike) > 1:
                raise ValueError(f"both {alike[0]!r} and {alike[1]!r} could be the {wanted}")
            return alike

        answers = [name for wanted in self._answers for name in own(wanted)]
        if self._settings.answer_column and not answers:
            raise ValueError(f"the field {self._answers[0]!r} is missing (data.answer_column)")
        others = {"tools", *self._required, *self._placeholders} - {"prompt", "answer", *names}
        aliases = {wanted: name for wanted in sorted(others) for name in own(wanted)}
        return [name for wanted in self._prompts for name in own(wanted)], answers, aliases

    def _templated(self, template: str, row: Row) -> Any:
        """Returns the prompt with the template applied, in a chat to the last user message."""

        def fill(prompt: Any) -> str:
            values = row | {"prompt": prompt}
            if empty := [name for name in self._placeholders if values[name] is None]:
                raise ValueError(f"the field {empty[0]!r} is empty, and data.template needs it")
            return PLACEHOLDER.sub(lambda match: str(values[match[1]]), template)

        if isinstance(chat := row["prompt"], str):
            return fill(chat)
        users = [m for m in chat if m["role"] == "user" and isinstance(m.get("content"), str)]
        if not users:
            raise ValueError("data.template needs a user message that is text")
        users[-1]["content"] = fill(users[-1]["content"])
        return chat


def _checked_prompt(column: str, value: Any) -> Any:
    if isinstance(value, str) and value.strip():
        return value
    if value in ([], {}) or isinstance(value, str):
        raise ValueError(f"{column} is empty")
    if not isinstance(value, list) or not all(map(_is_message, value)):
        raise ValueError(f"{column} must be text, or a list of messages with role and content")
    return list(map(checked_message, value))


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or bool(value.get("tool_calls"))


def _take_reply_as_answer(row: Row) -> None:
    """Removes the worked reply that ends a `messages` chat, as the model must not see it."""
    chat = row["prompt"]
    if isinstance(chat, list) and len(chat) > 1 and chat[-1]["role"] == "assistant":
        reply = chat.pop().get("content")
        row["answer"] = reply if row["answer"] is None else row["answer"]
