"""Where a run's metrics go, besides metrics.jsonl."""

import re
from typing import Annotated

from pydantic import AfterValidator

from paceline.config.base import Section


def _checked_project(name: str) -> str:
    if not re.fullmatch(r"([^/\\#?%:]+/)?[^/\\#?%:]{1,128}", name):
        raise ValueError(r"expected project or entity/project, with none of \ # ? % :")
    return name


class InsightConfig(Section):
    tensorboard: bool = True
    """Write the metrics to `tensorboard/` in the run folder too."""
    wandb: Annotated[str, AfterValidator(_checked_project)] | None = None
    """Send the metrics and settings to this Weights & Biases `project` or `entity/project`."""
