"""Defines `paceline.train`, which runs what `paceline train` does and returns the results."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from paceline import storage
from paceline.checks.preflight import check_run_folder
from paceline.config import Config
from paceline.config.yaml_io import dump_yaml
from paceline.errors import PacelineError, Stopped
from paceline.launch.child import Child
from paceline.launch.local import Launcher, check_local
from paceline.launch.progress import Display
from paceline.models.length import with_default_length
from paceline.plugins.closures import FOLDER_VARIABLE, Closures
from paceline.processes import stop_signals
from paceline.run_folder import RunFolder, read_jsonl, write_model_step
from paceline.script.arguments import Settings, config_of

Metrics = dict[str, Any]
OnStep = Callable[[Metrics], object]

_EXPORT_SECONDS = 3 * 3600


@dataclass(frozen=True)
class Run:
    """The results of `paceline.train`."""

    dir: Path
    """The run folder."""
    metrics: list[Metrics] = field(repr=False)
    """A row for each step. A run with held-out prompts begins with their scores, as step 0."""
    stopped: bool
    """Whether it ended before `grpo.steps`."""

    @property
    def model(self) -> Path:
        """The folder of the trained model, which Transformers and vLLM load."""
        return RunFolder(self.dir).model

    def rollouts(self) -> Iterator[dict[str, Any]]:
        """Yields the record of each completion."""
        return read_jsonl(RunFolder(self.dir).rollouts)


def train(
    config: str | Path | Settings | None = None, *, on_step: OnStep | None = None, **sections: Any
) -> Run:
    """Trains on this machine, and returns when the run has ended.

    `config` is a config file or a dict, and the keys in `sections` replace its own. Data may be
    rows, and a reward, an agent or a loss may be a function. `on_step` gets each step's metrics,
    and stops the run by returning True. An interrupt is raised once a checkpoint is written.
    """
    if FOLDER_VARIABLE in os.environ:
        raise PacelineError(
            "a run's own process called paceline.train, by importing the module of a function: "
            "move the call out of that module"
        )
    with tempfile.TemporaryDirectory(prefix="paceline-") as scratch:
        closures, path = Closures(Path(scratch)), Path(scratch, "config.yaml")
        given = config_of(config or {}, sections, closures)
        path.write_text(dump_yaml(given.model_dump(mode="json", exclude_unset=True)), "utf-8")
        # The trainer makes the other checks: here, users' modules would stay imported as they are.
        check_local(given)
        check_run_folder(given)
        settings, folder = with_default_length(given), RunFolder(given.run.dir)
        folder.create()
        display = _CallingDisplay(settings, folder, on_step)
        launcher, stopped = Launcher(settings, folder, display, closures.env), False
        try:
            with display, _restoring_signal_handlers():
                launcher.run("trainer", [str(path)])
        except Stopped:
            stopped = True
            display.say('Stopped. Add run={"resume": True} to its settings to continue.')
    if launcher.signals:  # The caller's own handler decides what follows.
        signal.raise_signal(launcher.signals[0])
    if display.error:
        raise display.error
    if stopped:
        _export_checkpoint(folder)
    else:
        display.summarise()
    return Run(folder.root, folder.read_metrics(), stopped)


class _CallingDisplay(Display):
    """Shows progress, and calls `on_step` until that asks for a stop or raises."""

    def __init__(self, config: Config, folder: RunFolder, on_step: OnStep | None) -> None:
        super().__init__(config, folder)
        self._on_step = on_step
        self.error: BaseException | None = None

    def show_row(self, row: Metrics) -> None:
        super().show_row(row)
        if self._on_step and row["step"] and not self.wants_stop:
            try:
                answer = self._on_step(dict(row))
            except BaseException as error:  # It is raised once the run has its checkpoint.
                self.error, answer = error, True
            self.wants_stop = answer is True or answer is np.True_


@contextlib.contextmanager
def _restoring_signal_handlers() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler or signal.SIG_DFL)


def _export_checkpoint(folder: RunFolder) -> None:
    """Gives a run that stopped early its model, from the newest checkpoint."""
    if not (saved := folder.steps_saved()):
        return
    with storage.atomic_folder(folder.model) as partial:
        child = Child("export", ["export", str(saved[-1]), str(partial)], {}, folder.log("export"))
        child.finish(_EXPORT_SECONDS)
        write_model_step(partial, int(saved[-1].name.removeprefix("step_")))
