"""`paceline eval`: a fleet on this machine, for one pass over held-out prompts."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from paceline.cli.weights import loadable
from paceline.config import Config
from paceline.config.load import flattened, read_settings, validated
from paceline.config.schema import HUB_PREFIX
from paceline.config.yaml_io import dump_yaml
from paceline.errors import PacelineError, Stopped
from paceline.launch.local import Launcher, prepare
from paceline.models.length import with_default_length
from paceline.run_folder import RunFolder

_OF_TRAINING = ("algorithm", "grpo", "lora", "refit", "trainer", "run")


class _Warnings:
    """The result alone goes to stdout."""

    def say(self, text: str) -> None:
        print(text, file=sys.stderr)

    def refresh(self, status: object) -> None:
        pass


def evaluate(source: Path | None, overrides: list[str], output: Path | None) -> None:
    """`source` is a config, or a run folder or checkpoint, which brings settings and weights."""
    if output and (output.is_dir() or not output.absolute().parent.is_dir()):
        raise PacelineError(f"--output: cannot write a file at {output}")
    if output and output.is_file() and output.stat().st_size:
        raise PacelineError(f"--output: {output} is there already")
    is_trained = source is not None and source.is_dir()
    settings = _settings_of(source) if source and is_trained else {}
    settings |= read_settings(None if is_trained else source, overrides)
    if not settings.get("data.eval"):
        raise PacelineError("name the prompts to score, with --data or data.eval")
    with tempfile.TemporaryDirectory(prefix="paceline-eval-") as scratch:
        settings = _for_evaluation(settings, Path(scratch))
        validated(Config, settings)  # Before the export, which takes a while.
        settings["model.name"] = loadable(settings["model.name"], Path(scratch, "model"))
        config = with_default_length(validated(Config, settings))
        path = Path(scratch, "config.yaml")
        path.write_text(dump_yaml(config.model_dump(mode="json")), "utf-8")
        folder = prepare(config)
        try:
            Launcher(config, folder, _Warnings()).run("evaluator", [str(path)])
        except Stopped:
            raise PacelineError("stopped before the evaluation was done") from None
        (metrics,) = folder.read_metrics()
        print(json.dumps(metrics, indent=1))
        if output:
            try:
                shutil.copyfile(folder.rollouts, output)
            except OSError as error:
                raise PacelineError(f"cannot write {output}: {error.strerror}") from None


def _settings_of(trained: Path) -> dict[str, Any]:
    own = {"model.name": str(trained.absolute())}
    if RunFolder(trained).config.exists():
        return read_settings(RunFolder(trained).config, []) | own
    try:
        return flattened(json.loads((trained / "checkpoint.json").read_bytes())["config"]) | own
    except (OSError, ValueError, KeyError):
        return own  # A model's folder, if anything.


def _for_evaluation(settings: dict[str, Any], scratch: Path) -> dict[str, Any]:
    kept = {k: v for k, v in settings.items() if k.partition(".")[0] not in _OF_TRAINING}
    sources = settings["data.eval"]
    sources = [
        f"{source}@test" if str(source).startswith(HUB_PREFIX) and "@" not in source else source
        for source in (sources if isinstance(sources, list) else [sources])
    ]
    return kept | {
        "data.train": sources,
        "run.dir": scratch / "run",
        "run.seed": settings.get("run.seed", 0),
    }
