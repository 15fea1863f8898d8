"""Turns the arguments of `paceline.train`, which may hold rows and functions, into a config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.config import Config
from paceline.config.load import flattened, read_settings, validated
from paceline.config.schema import RunConfig
from paceline.errors import PacelineError
from paceline.plugins.closures import Closures
from paceline.script.rows import names_files, save_rows

Settings = Mapping[str, Any]

_MAIN_KEYS = {"model": "name", "data": "train", "agent": "name", "teacher": "name"}
"""A section that is given as one value stands for this key of it."""
_TAKE_FUNCTIONS = "reward", "reward.name", "agent.name", "algorithm.loss"
_TAKE_ROWS = "data.train", "data.eval"
_TAKE_MODELS = "model.name", "teacher.name"


def config_of(source: str | Path | Settings, sections: Settings, closures: Closures) -> Config:
    """Returns the config in `source`, with the keys in `sections` in place of its own."""
    if isinstance(source, Mapping):
        settings, layers = {"run.dir": str(RunConfig().dir.absolute())}, [source, sections]
    else:
        settings, layers = {"run.dir": os.path.abspath(f"runs/{Path(source).stem}")}, [sections]
        settings |= read_settings(Path(source), [])
    for layer in layers:
        of_the_run = {key: value for key, value in layer.items() if key.split(".")[0] == "run"}
        settings |= flattened(_Saver(closures, Path()).plain(of_the_run))
    # Rows stay with the run, where `paceline eval` finds them.
    saver = _Saver(closures, Path(str(settings["run.dir"]), "data"))
    for layer in layers:
        settings |= flattened(saver.plain(layer))
    return validated(Config, settings)


@dataclass
class _Saver:
    """Saves rows and functions, so that settings can name them."""

    closures: Closures
    data_folder: Path

    def plain(self, value: Any, key: str = "") -> Any:
        """Returns the setting with this dotted key as a config file would hold it."""
        key = key.removeprefix("environments.")
        if value is None:
            return None
        if key in _MAIN_KEYS and not isinstance(value, Mapping):
            value = {_MAIN_KEYS[key]: value}
        if key in _TAKE_ROWS and not names_files(value, key):
            return str(save_rows(value, self.data_folder, key))
        if key in _TAKE_FUNCTIONS and callable(value):
            return self.closures.add(value, key)
        if key in _TAKE_MODELS and hasattr(value, "save_pretrained"):
            raise PacelineError(
                f"{key}: other processes load the model, so give its name, or a folder that "
                "save_pretrained has written"
            )
        if isinstance(value, Mapping):
            return {k: self.plain(item, f"{key}.{k}".lstrip(".")) for k, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(item, key) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value
