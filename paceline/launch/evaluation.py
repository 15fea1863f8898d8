"""Runs a fleet on this machine for one pass over held-out prompts, for `paceline eval`."""

import json
from pathlib import Path
from typing import Any

from paceline.config import Config
from paceline.config.data import HUB_PREFIX
from paceline.config.environments import EnvironmentConfig
from paceline.config.load import flattened, overridden, read_settings, validated
from paceline.config.yaml_io import dump_yaml
from paceline.errors import PacelineError, Stopped
from paceline.launch.local import Launcher, Screen, prepare
from paceline.models.length import with_default_length
from paceline.run_folder import RunFolder

_NO_PROMPTS = "name the prompts to score, with --data or data.eval"
_TRAINING_SECTIONS = ("algorithm", "grpo", "lora", "refit", "trainer", "run")


def settings_of(source: Path | None, overrides: list[str], scratch: Path) -> dict[str, Any]:
    """Returns checked settings. `source` is a config, or a run folder or checkpoint to score."""
    is_trained = source is not None and source.is_dir()
    settings = _saved_settings(source) if source and is_trained else read_settings(source, [])
    settings = overridden(settings, overrides)
    kept = {k: v for k, v in settings.items() if k.partition(".")[0] not in _TRAINING_SECTIONS}
    kept |= {"run.dir": scratch / "run", "run.seed": settings.get("run.seed", 0)}
    if kept.get("environments"):
        kept = _of_scored_environments(kept)
    else:
        kept["data.train"] = _stand_in(kept.get("data.eval"))
    validated(Config, kept)  # This comes before the export, which takes a while.
    return kept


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


def _stand_in(held_out: Any) -> list[str]:
    """Returns the held-out sources as a `data.train`, which every config needs."""
    if not held_out:
        raise PacelineError(_NO_PROMPTS)
    return [
        f"{source}@test" if str(source).startswith(HUB_PREFIX) and "@" not in source else source
        for source in (held_out if isinstance(held_out, list) else [held_out])
    ]


def _of_scored_environments(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the environments that have no held-out prompts, with what only they inherit."""
    scored, used, unused = [], set[str](), {"data.train"}
    for given in settings["environments"]:
        entry = validated(EnvironmentConfig, given, f"environments.{given['name']}.")
        inherited = entry.inherited(settings).keys() - {"data.train"}
        if held_out := (settings | entry.settings).get("data.eval"):
            scored.append(given | {"data": entry.data | {"train": _stand_in(held_out)}})
            used |= inherited
        else:
            unused |= inherited
    if not scored:
        raise PacelineError(_NO_PROMPTS)
    return {k: v for k, v in settings.items() if k not in unused - used} | {"environments": scored}


def _saved_settings(trained: Path) -> dict[str, Any]:
    own = {"model.name": str(trained.absolute())}
    if RunFolder(trained).config.exists():
        return read_settings(RunFolder(trained).config, []) | own
    try:
        return flattened(json.loads((trained / "checkpoint.json").read_bytes())["config"]) | own
    except (OSError, ValueError, KeyError):
        return own  # It is a model's folder, if anything.
