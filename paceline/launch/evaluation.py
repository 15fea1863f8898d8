"""Runs a fleet on this machine for one pass over held-out prompts, for `paceline eval`."""

import json
from pathlib import Path
from typing import Any

from paceline.config import Config
from paceline.config.data import HUB_PREFIX
from paceline.config.load import flattened, read_settings, validated
from paceline.config.yaml_io import dump_yaml
from paceline.errors import PacelineError, Stopped
from paceline.launch.local import Launcher, Screen, prepare
from paceline.models.length import with_default_length
from paceline.run_folder import RunFolder

_TRAINING_SECTIONS = ("algorithm", "grpo", "lora", "refit", "trainer", "run")


def settings_of(source: Path | None, overrides: list[str], scratch: Path) -> dict[str, Any]:
    """Returns checked settings. `source` is a config, or a run folder or checkpoint to score."""
    is_trained = source is not None and source.is_dir()
    settings = _saved_settings(source) if source and is_trained else {}
    settings |= read_settings(None if is_trained else source, overrides)
    if not settings.get("data.eval"):
        raise PacelineError("name the prompts to score, with --data or data.eval")
    kept = {k: v for k, v in settings.items() if k.partition(".")[0] not in _TRAINING_SECTIONS}
    sources = settings["data.eval"]
    sources = [
        f"{source}@test" if str(source).startswith(HUB_PREFIX) and "@" not in source else source
        for source in (sources if isinstance(sources, list) else [sources])
    ]
    seed = settings.get("run.seed", 0)
    settings = kept | {"data.train": sources, "run.dir": scratch / "run", "run.seed": seed}
    validated(Config, settings)  # This comes before the export, which takes a while.
    return settings


def run(settings: dict[str, Any], scratch: Path) -> RunFolder:
    """Returns the folder that holds the scores and the completions."""
    config = with_default_length(validated(Config, settings))
    path = scratch / "config.yaml"
    path.write_text(dump_yaml(config.model_dump(mode="json")), "utf-8")
    folder = prepare(config)
    try:
        Launcher(config, folder, Screen()).run("evaluator", [str(path)])
    except Stopped:
        raise PacelineError("stopped before the evaluation was done") from None
    return folder


def _saved_settings(trained: Path) -> dict[str, Any]:
    own = {"model.name": str(trained.absolute())}
    if RunFolder(trained).config.exists():
        return read_settings(RunFolder(trained).config, []) | own
    try:
        return flattened(json.loads((trained / "checkpoint.json").read_bytes())["config"]) | own
    except (OSError, ValueError, KeyError):
        return own  # It is a model's folder, if anything.
