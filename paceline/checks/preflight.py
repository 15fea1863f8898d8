"""Checks everything that can be checked before a model loads. Only a teacher needs torch."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from paceline.config import Config
from paceline.data import Rows, read_rows
from paceline.data.pictures import check_images, has_images, refuse_images
from paceline.envs.registry import environment_of
from paceline.errors import PacelineError
from paceline.extras import is_installed, require_installed
from paceline.losses import load_loss
from paceline.models.hub import check_model
from paceline.models.length import chat_template_of
from paceline.models.template import check_kwargs
from paceline.models.validate import check_fit
from paceline.net.auth import check_exposure
from paceline.plugins.kept_code import Code
from paceline.plugins.loader import load_function
from paceline.rewards.function import ambiguous_column, metric_names
from paceline.run_folder import RunFolder

ROWS_AT_LAUNCH = 20_000
"""How many rows a launcher checks. The trainer reads them all, before it loads a model."""


@dataclass(frozen=True)
class RunInputs:
    """What the checks read, so that the trainer need not read it again."""

    train: Rows
    eval: Rows | None
    model: dict[str, Any]
    """The model's config.json."""
    reward_sha256: str
    required_columns: Collection[str] = ()
    has_images: bool = False

    def resolve(self, config: Config) -> Config:
        """Returns the config with `model.images` on if the data has any."""
        model = config.model.model_copy(update={"images": self.has_images or config.model.images})
        return config.model_copy(update={"model": model})


def preflight(config: Config, first_rows: int | None = None) -> RunInputs:
    """Raises a PacelineError for the first thing that would stop this run."""
    check_exposure(config.trainer.listen)
    check_run_folder(config)
    check_packages(config)
    return check_inputs(config, first_rows)


def check_run_folder(config: Config) -> None:
    if not config.run.resume:
        RunFolder(config.run.dir).check_unused()


def check_packages(config: Config) -> None:
    """Raises if a package that the trainer needs is missing."""
    if config.trainer.needs_megatron:
        require_installed("megatron", "trainer.backend")
    if config.insight.wandb and not is_installed("wandb"):
        raise PacelineError("insight.wandb is set, but wandb is not installed: pip install wandb")


def check_inputs(config: Config, first_rows: int | None = None) -> RunInputs:
    """Makes the checks that hold on any machine that sees the same files."""
    user_code, data = environment_of(config).load(), config.data
    _check_pass_on(config)
    assert data.train
    train = read_rows(data.train, data, user_code.required_columns, limit=first_rows)
    limit = min(filter(None, [first_rows, config.eval.max_prompts]), default=None)
    held_out = None
    if data.eval:
        held_out = read_rows(data.eval, data, user_code.required_columns, "test", limit=limit)
    for rows in filter(None, [train, held_out]):
        _check_column_names(rows, user_code.ambiguous_columns)
    if (template := config.model.chat_template) and not template.is_file():
        raise PacelineError(f"model.chat_template: there is no file {template}")
    model = check_model(config.model)
    check_kwargs(chat_template_of(config), config.model.chat_template_kwargs)
    check_fit(config, model)
    may_see = "vision_config" in model and config.model.images is not False
    shows_images = may_see and any(map(has_images, filter(None, [train, held_out])))
    for rows in filter(None, [train, held_out]):
        (check_images if shows_images else refuse_images)(rows.name, rows)
    if config.algorithm.loss:
        load_loss(config.algorithm.loss)
    for view in config.by_environment().values():
        if view.teacher.is_set:
            from paceline.teacher.check import check_teacher  # It loads torch.

            check_teacher(view, shows_images)
    required = user_code.required_columns
    return RunInputs(train, held_out, model, user_code.sha256, required, shows_images)


def loaded_code(config: Config) -> list[Code]:
    """Returns the code of the run's rewards, agent and loss, as this process first read it."""
    code, loss = environment_of(config).load().code, config.algorithm.loss
    return [*code, load_function(loss, "algorithm.loss")[1]] if loss else code


def _check_pass_on(config: Config) -> None:
    wanted, names = config.eval.pass_on, metric_names(config.reward)
    if wanted == "total" and wanted in names and len(names) > 1:
        raise PacelineError(
            "eval.pass_on=total could be the weighted sum or the function total: rename that"
        )
    # The names of an agent's rewards are known only once it has run.
    if wanted not in (None, "total", *names) and not config.agent.name:
        known = ", ".join([*names, "total"])
        raise PacelineError(f"eval.pass_on: there is no reward {wanted!r}: use one of {known}")


def _check_column_names(rows: Rows, ambiguous: Collection[str]) -> None:
    if ambiguous and (name := next((n for row in rows for n in ambiguous if n in row), None)):
        raise PacelineError(f"{rows.name}: {ambiguous_column(name)}")
