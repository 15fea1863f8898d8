"""Turns data rows into token ids."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from paceline import images
from paceline.checks.preflight import RunInputs
from paceline.config import Config
from paceline.config.data import DataConfig
from paceline.config.environments import DEFAULT_ENVIRONMENT
from paceline.data import Row, Rows
from paceline.data.pictures import without_inline_images
from paceline.errors import PacelineError, describe
from paceline.models.chat import encode_with_images
from paceline.models.spec import ModelSpec
from paceline.types import Prompt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompts:
    """Tokenises each row when it is drawn, so a large file costs nothing up front."""

    rows: Rows
    spec: ModelSpec
    settings: DataConfig
    environment: str = DEFAULT_ENVIRONMENT

    def check(self) -> None:
        """Fails now on what would otherwise fail once the model has loaded."""
        has_chats = self.settings.chat or self.settings.system_prompt or self.rows.has_chats
        if has_chats and not self.spec.tokenizer.chat_template:
            raise PacelineError(
                f"{self.rows.name} is read as chats, but the tokenizer has no chat template: "
                "name a Jinja file in model.chat_template"
            )
        if "tools" in self.rows[0]:  # Each row has every column.
            offering = (n for n in range(len(self.rows)) if self.rows[n]["tools"])
            if (first := next(offering, None)) is not None:
                self.get(0, first)
        if next(iter(self), None) is None:
            raise PacelineError(
                f"no prompt in {self.rows.name} is shorter than model.max_length, "
                f"{self.spec.max_length} tokens"
            )

    def all(self) -> list[Prompt]:
        """Returns every prompt that fits in model.max_length."""
        self.check()
        prompts = list(self)
        if skipped := len(self.rows) - len(prompts):
            log.warning("%d prompts in %s do not fit in model.max_length", skipped, self.rows.name)
        return prompts

    def __iter__(self) -> Iterator[Prompt]:
        return filter(None, (self.get(0, row) for row in range(len(self.rows))))

    def get(self, epoch: int, row: int) -> Prompt | None:
        """Returns the row's prompt, or None if it leaves no room for a completion."""
        try:
            return self.encoded(epoch, row, self.rows[row], opens_paths=True)
        except Exception as error:
            raise PacelineError(f"{self.rows.name}: prompt {row}: {describe(error)}") from None

    def encoded(
        self, epoch: int, row: int, columns: Row, *, opens_paths: bool = False
    ) -> Prompt | None:
        tokens, loaded_images = encode_with_images(
            self.spec,
            columns["prompt"],
            # A model without images must refuse a picture, but not a container's name.
            [one for one in images.of_row(columns) if self.spec.vision or images.is_inline(one)],
            self.settings.chat,
            self.settings.system_prompt,
            tools=columns.get("tools"),
            opens_paths=opens_paths,
        )
        if not 0 < len(tokens) < self.spec.max_length:
            return None
        prompt = Prompt(
            row, epoch, np.array(tokens, np.int32), columns, environment=self.environment
        )
        if not loaded_images:
            return prompt
        shown = without_inline_images(columns)
        return replace(prompt, row=shown, images=loaded_images, row_with_images=columns)


def held_out_prompts(config: Config, inputs: RunInputs, spec: ModelSpec) -> list[Prompt]:
    """Returns the held-out prompts of every environment."""
    return [
        prompt
        for name, view in config.by_environment().items()
        if (rows := inputs.environments[name].eval)
        for prompt in Prompts(rows, spec, view.data, name).all()
    ]
