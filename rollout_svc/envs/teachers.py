"""Keeps a replica's teachers, and adds their logprobs to sampled groups."""

from dataclasses import replace

import numpy as np
import torch

from paceline.config import Config
from paceline.errors import describe
from paceline.models.spec import ModelSpec
from paceline.rewards.errors import FatalRewardError
from paceline.teacher.base import Targets, Teacher
from paceline.teacher.local import LocalTeacher
from paceline.teacher.served import ServedTeacher
from paceline.types import Completion, Prompt

MIN_LOGPROB = -80.0  # A teacher may rule a token out, and a metric must stay finite.


class Teachers:
    """Has each environment's teacher. Environments that name the same one share it."""

    def __init__(self, config: Config, student: ModelSpec, device: torch.device) -> None:
        """Loads the teachers. That comes before an engine takes what is left of the GPU."""
        self._shared: dict[object, Teacher] = {}
        self._by_environment: dict[str, Teacher] = {}
        for name, view in config.by_environment().items():
            if (settings := view.teacher).is_set:
                key = settings.name, settings.url, settings.revision
                if key not in self._shared:
                    self._shared[key] = (
                        ServedTeacher(settings, student.tokenizer, view.scoring.patience)
                        if settings.url
                        else LocalTeacher(settings, student, device)
                    )
                self._by_environment[name] = self._shared[key]

    async def taught(
        self, prompt: Prompt, completions: list[Completion], temperature: float
    ) -> list[Completion]:
        """Returns the completions, with `teacher_logprobs` if their environment has a teacher."""
        if not (teacher := self._by_environment.get(prompt.environment)):
            return completions
        each = [Targets.of(completion, prompt) for completion in completions]
        try:
            found = await teacher.logprobs([one for own in each for one in own], temperature)
            if any(np.isnan(values).any() for values in found):
                raise ValueError("a logprob is NaN")
        except Exception as error:
            raise FatalRewardError(f"the teacher failed: {describe(error)}") from error
        parts = (values.clip(MIN_LOGPROB, 0) for values in found)
        return [
            replace(completion, teacher_logprobs=np.concatenate([next(parts) for _ in own]))
            for completion, own in zip(completions, each, strict=True)
        ]

    def sleep(self) -> None:
        for teacher in self._shared.values():
            teacher.sleep()
