"""Turns data rows into token ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paceline.data import Row
from paceline.errors import PacelineError, describe
from paceline.models.spec import ModelSpec
from paceline.types import Prompt


@dataclass(frozen=True)
class Prompts:
    """Rows are tokenised when they are drawn, so a large file costs nothing up front."""

    rows: list[Row]
    path: Path
    spec: ModelSpec
    chat: bool | None

    def check(self) -> None:
        """Fails now on what would otherwise fail once the model has loaded."""
        has_chats = self.chat or any(not isinstance(row["prompt"], str) for row in self.rows)
        if has_chats and not self.spec.tokenizer.chat_template:
            raise PacelineError(
                f"{self.path} is read as chats, but the tokenizer has no chat template: "
                "name a Jinja file in model.chat_template"
            )
        if next(iter(self), None) is None:
            raise PacelineError(
                f"no prompt in {self.path} is shorter than model.max_length, "
                f"{self.spec.max_length} tokens"
            )

    def __iter__(self) -> Iterator[Prompt]:
        return filter(None, (self.get(0, row) for row in range(len(self.rows))))

    def get(self, epoch: int, row: int) -> Prompt | None:
        """None if the prompt leaves no room for a completion."""
        try:
            tokens = self._encode(self.rows[row]["prompt"])
        except Exception as error:
            raise PacelineError(f"{self.path}: prompt {row}: {describe(error)}") from None
        if not 0 < len(tokens) < self.spec.max_length:
            return None
        return Prompt(row, epoch, np.array(tokens, np.int32), self.rows[row])

    def _encode(self, prompt: str | list[Row]) -> list[int]:
        tokenizer = self.spec.tokenizer
        if isinstance(prompt, str):
            if self.chat or (self.chat is None and tokenizer.chat_template):
                return self._encode([{"role": "user", "content": prompt}])
            has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            return tokenizer.encode(prompt, add_special_tokens=not has_bos)
        # The template writes the BOS itself. A last assistant message is one to be continued.
        resumes = prompt[-1]["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            prompt,
            tokenize=False,
            add_generation_prompt=not resumes,
            continue_final_message=resumes,
        )
        return tokenizer.encode(text, add_special_tokens=False)
