"""Everything that can be checked before a model loads. Imports no torch."""

import importlib.util
from dataclasses import dataclass

from paceline.config import Config
from paceline.data import Row, read_rows
from paceline.errors import PacelineError
from paceline.models.hub import check_model
from paceline.rewards.function import Reward
from paceline.run_folder import RunFolder
from paceline.wire import check_exposure


@dataclass(frozen=True)
class Inputs:
    train: list[Row]
    eval: list[Row]
    reward_sha256: str


def preflight(config: Config) -> Inputs:
    """Raises a PacelineError for the first thing that would stop this run."""
    check_exposure(config.trainer.listen)
    if not config.run.resume:
        RunFolder(config.run.dir).check_unused()
    if config.trainer.backend == "megatron":
        require_installed("megatron", "trainer.backend")
    reward = Reward(config.reward)
    train = read_rows(config.data.train, reward.required_columns)
    held_out = read_rows(config.data.eval, reward.required_columns) if config.data.eval else []
    if (template := config.model.chat_template) and not template.is_file():
        raise PacelineError(f"model.chat_template: there is no file {template}")
    check_model(config.model.name)
    return Inputs(train, held_out[: config.eval.max_prompts], reward.sha256)


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def require_installed(package: str, key: str) -> None:
    if not is_installed(package):
        raise PacelineError(
            f"{key}={package}, but it is not installed: in the checkout, "
            f"run pip install '.[{package}]'"
        )
