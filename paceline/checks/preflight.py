"""Checks everything that can be checked before a model loads. Only a teacher needs torch."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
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
class EnvironmentInputs:
    """One environment's rows, and what its reward needs of them."""

    train: Rows
    eval: Rows | None
    reward_sha256: str
    required_columns: Collection[str] = ()


@dataclass(frozen=True)
class RunInputs:
    """What the checks read, so that the trainer need not read it again."""

    environments: dict[str, EnvironmentInputs]
    model: dict[str, Any]
    """The model's config.json."""
    has_images: bool = False

    @property
    def reward_sha256(self) -> str:
        return ",".join(own.reward_sha256 for own in self.environments.values())

    def resolve(self, config: Config) -> Config:
        """Returns the config with `model.images` on if the data has any, and epochs as steps."""
        model = config.model.model_copy(update={"images": self.has_images or config.model.images})
        grpo = config.grpo.model_copy(update={"steps": self._steps(config), "epochs": None})
        return config.model_copy(update={"model": model, "grpo": grpo})

    def describe(self, config: Config) -> str:
        """Says how many prompts there are, and how many steps the epochs take."""
        parts = [
            (f"{name} has " if config.environments else "")
            + f"{len(own.train)} prompts, {len(own.eval or ())} held out"
            for name, own in self.environments.items()
        ]
        steps = [f"the epochs take {self._steps(config)} steps"] if config.grpo.epochs else []
        return "; ".join(parts + steps)

    def _steps(self, config: Config) -> int:
        if not config.grpo.epochs:
            return config.grpo.steps
        # As floats, 0.1 epochs of 30 rows would be a little over 3 prompts.
        epochs = Fraction(str(config.grpo.epochs))
        weights = {name: Fraction(str(weight)) for name, weight in config.weights.items()}
        rounds = max(len(own.train) / weights[name] for name, own in self.environments.items())
        prompts = sum(math.ceil(epochs * rounds * weight) for weight in weights.values())
        return math.ceil(prompts / config.grpo.prompts_per_step)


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
    views, environments = config.by_environment(), {}
    for name, view in views.items():
        try:
            environments[name] = _environment_inputs(view, first_rows)
        except PacelineError as error:
            if not config.environments:
                raise
            raise PacelineError(f"environments.{name}: {error}") from None
    if (template := config.model.chat_template) and not template.is_file():
        raise PacelineError(f"model.chat_template: there is no file {template}")
    model = check_model(config.model)
    check_kwargs(chat_template_of(config), config.model.chat_template_kwargs)
    check_fit(config, model)
    all_rows = [rows for own in environments.values() for rows in (own.train, own.eval) if rows]
    may_see = "vision_config" in model and config.model.images is not False
    shows_images = may_see and any(map(has_images, all_rows))
    for rows in all_rows:
        (check_images if shows_images else refuse_images)(rows.name, rows)
    if config.algorithm.loss:
        load_loss(config.algorithm.loss)
    for view in views.values():
        if view.teacher.is_set:
            from paceline.teacher.check import check_teacher  # It loads torch.

            check_teacher(view, shows_images)
    return RunInputs(environments, model, shows_images)


def loaded_code(config: Config) -> list[Code]:
    """Returns the code of the run's rewards, agents and loss, as this process first read it."""
    views, loss = config.by_environment().values(), config.algorithm.loss
    code = [one for view in views for one in environment_of(view).load().code]
    return [*code, load_function(loss, "algorithm.loss")[1]] if loss else code


def _environment_inputs(view: Config, first_rows: int | None) -> EnvironmentInputs:
    user_code, data = environment_of(view).load(), view.data
    _check_pass_on(view)
    assert data.train
    required = user_code.required_columns
    train = read_rows(data.train, data, required, limit=first_rows)
    limit = min(filter(None, [first_rows, view.eval.max_prompts]), default=None)
    held_out = read_rows(data.eval, data, required, "test", limit=limit) if data.eval else None
    for rows in filter(None, [train, held_out]):
        _check_column_names(rows, user_code.ambiguous_columns)
    return EnvironmentInputs(train, held_out, user_code.sha256, required)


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
