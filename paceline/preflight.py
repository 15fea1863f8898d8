"""Everything that can be checked before a model loads. Imports no torch."""

import importlib.util
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from paceline.config import Config
from paceline.data import Rows, read_rows
from paceline.data.pictures import check_images
from paceline.errors import PacelineError
from paceline.images import FAMILIES
from paceline.losses import load_loss
from paceline.models.fit import check_fit
from paceline.models.hub import check_model
from paceline.rewards.agent import Agent
from paceline.rewards.weighted import WeightedReward
from paceline.run_folder import RunFolder
from paceline.wire import check_exposure

ROWS_AT_LAUNCH = 20_000
"""That a launcher checks. The trainer reads them all, before it loads a model."""


@dataclass(frozen=True)
class Inputs:
    train: Rows
    eval: Rows | None
    model: dict[str, Any]
    """Its config.json."""
    reward_sha256: str
    required_columns: Collection[str] = ()


def preflight(config: Config, first_rows: int | None = None) -> Inputs:
    """Raises a PacelineError for the first thing that would stop this run."""
    check_exposure(config.trainer.listen)
    check_run_folder(config)
    check_packages(config)
    return check_inputs(config, first_rows)


def check_run_folder(config: Config) -> None:
    if not config.run.resume:
        RunFolder(config.run.dir).check_unused()


def check_packages(config: Config) -> None:
    """Those that the trainer needs."""
    if config.trainer.needs_megatron:
        require_installed("megatron", "trainer.backend")
    if config.insight.wandb and not is_installed("wandb"):
        raise PacelineError("insight.wandb is set, but wandb is not installed: pip install wandb")


def check_inputs(config: Config, first_rows: int | None = None) -> Inputs:
    """What holds on any machine that sees the same files."""
    reward, data = load_judge(config), config.data
    train = read_rows(data.train, data, reward.required_columns, limit=first_rows)
    limit = min(filter(None, [first_rows, config.eval.max_prompts]), default=None)
    held_out = None
    if data.eval:
        held_out = read_rows(data.eval, data, reward.required_columns, "test", limit=limit)
    if (template := config.model.chat_template) and not template.is_file():
        raise PacelineError(f"model.chat_template: there is no file {template}")
    check_fit(config, model := check_model(config.model.name))
    for rows in filter(None, [train, held_out]) if model["model_type"] in FAMILIES else ():
        check_images(rows.name, rows)
    if config.algorithm.loss:
        load_loss(config.algorithm.loss)
    return Inputs(train, held_out, model, reward.sha256, reward.required_columns)


def load_judge(config: Config) -> Agent | WeightedReward:
    """What gives this run its rewards."""
    return Agent(config.agent) if config.agent.name else WeightedReward(config.reward)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require_installed(package: str, key: str) -> None:
    if not is_installed(package):
        raise PacelineError(
            f"{key}={package}, but it is not installed: in the checkout, "
            f"run pip install '.[{package}]'"
        )
