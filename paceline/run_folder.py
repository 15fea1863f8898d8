"""Where a run keeps what it writes."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.config.yaml_io import dump_yaml, load_yaml
from paceline.errors import PacelineError
from paceline.storage import write_atomically

_CONFIG, _CONFIG_BESIDE_THE_USERS = "config.yaml", "config.resolved.yaml"
_MODEL_STEP = "paceline.json"


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def config(self) -> Path:
        """The run's resolved settings."""
        beside = self.root / _CONFIG_BESIDE_THE_USERS
        return beside if beside.exists() else self.root / _CONFIG

    @property
    def address(self) -> Path:
        return self.root / "address"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def rollouts(self) -> Path:
        return self.root / "rollouts.jsonl"

    @property
    def submitted(self) -> Path:
        return self.root / "submitted.jsonl"

    @property
    def timeline(self) -> Path:
        return self.root / "timeline.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def model(self) -> Path:
        return self.root / "model"

    def log(self, process: str) -> Path:
        return self.root / "logs" / f"{process}.log"

    def steps_saved(self) -> list[Path]:
        """The checkpoints, oldest first."""
        found = (p for p in self.checkpoints.glob("step_*") if p.name[5:].isdecimal())
        return sorted(found, key=lambda path: int(path.name[5:]))

    def model_is_newest(self) -> bool:
        """Returns whether `model/` exists, and no checkpoint is of a later step."""
        if not self.model.exists():
            return False
        if not (saved := self.steps_saved()):
            return True
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            step = json.loads((self.model / _MODEL_STEP).read_bytes())["step"]
            return step >= int(saved[-1].name[5:])
        # An early model does not record its step. It is the newest if the run reached its end.
        with contextlib.suppress(PacelineError, LookupError, TypeError):
            last = next(each_row_backwards(self.metrics), {})["step"]
            return last == load_yaml(self.config)["grpo"]["steps"]
        return False

    def write_config(self, settings: dict[str, Any], source: Path) -> None:
        """Records the resolved settings. A config.yaml of the user's own is left as it is."""
        path = self.config
        if path.exists() and (path.samefile(source) or not _lists_every_section(path, settings)):
            path = self.root / _CONFIG_BESIDE_THE_USERS
        write_atomically(path, dump_yaml(settings))

    def check_unused(self) -> None:
        """A folder counts as used once it holds results: a failed start leaves none."""
        files = self.metrics, self.rollouts, self.submitted
        has_rows = any(path.exists() and path.stat().st_size for path in files)
        if has_rows or self.model.exists() or self.steps_saved():
            raise PacelineError(
                f"{self.root} holds a run: continue it with run.resume=true, or set another run.dir"
            )

    def create(self) -> None:
        try:
            self.log("trainer").parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PacelineError(f"run.dir: cannot create {self.root}: {error.strerror}") from None

    def read_metrics(self) -> list[dict[str, Any]]:
        """The whole rows written so far."""
        return list(each_row(self.metrics))


def write_model_step(model: Path, step: int) -> None:
    """Records which step a run's final model is of, as file times do not survive a copy."""
    (model / _MODEL_STEP).write_text(json.dumps({"step": step}))


def _lists_every_section(path: Path, settings: dict[str, Any]) -> bool:
    try:
        return load_yaml(path).keys() == settings.keys()
    except PacelineError:
        return False


def each_row(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows of a JSONL file that may be growing, or not there yet."""
    if path.exists():
        with path.open("rb") as file:
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                yield _parse(path, line)


def each_row_backwards(path: Path) -> Iterator[dict[str, Any]]:
    """The same from the last row on, without reading what is not asked for."""
    if not path.exists():
        return
    with path.open("rb") as file:
        place, rest, is_whole = file.seek(0, os.SEEK_END), b"", False
        while place:
            size = min(place, max(len(rest), 1 << 16))
            place = file.seek(place - size)
            lines = (file.read(size) + rest).split(b"\n")
            rest = lines.pop(0) if place else b""
            for line in reversed(lines):
                if is_whole:  # What follows the last newline is not.
                    yield _parse(path, line)
                is_whole = True


def _parse(path: Path, line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    raise PacelineError(f"{path} is damaged: {line[:40]!r} begins no JSON object")
