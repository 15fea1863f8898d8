"""Checks a run's teacher before any weights are loaded."""

import torch

from paceline.config import Config
from paceline.errors import PacelineError
from paceline.models.hub import model_folder
from paceline.models.spec import ModelSpec
from paceline.teacher.local import teacher_spec
from paceline.teacher.served import ServedTeacher


def check_teacher(config: Config, shows_images: bool) -> None:
    """Raises unless the teacher can read all that the model is given and samples."""
    if shows_images or config.model.images:
        raise PacelineError("a teacher reads only text, and this run has images")
    folder = model_folder(config.model, with_weights=False)
    student = ModelSpec.load(folder, config, torch.device("cpu"))
    if config.teacher.url:
        ServedTeacher(config.teacher, student.tokenizer, patience=0)
    else:
        teacher_spec(config.teacher, student, with_weights=False)
