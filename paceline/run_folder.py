"""Names and reads the files in a run's folder."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.config.yaml_io import dump_yaml, load_yaml
from paceline.errors import PacelineError
from paceline.storage import write_atomically

_RESOLVED_CONFIG = "config.resolved.yaml"  # Used when config.yaml is the user's own.
_MODEL_STEP = "paceline.json"


class RunFolder:
    """Names the files that a run writes, and tells what state they are in."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.address = root / "address"
        self.metrics = root / "metrics.jsonl"
        self.rollouts = root / "rollouts.jsonl"
        self.submitted = root / "submitted.jsonl"
        self.timeline = root / "timeline.jsonl"
        self.tensorboard = root / "tensorboard"
        self.report = root / "report.html"
        self.checkpoints = root / "checkpoints"
        self.model = root / "model"
        self.best = root / "best"

    @property
    def config(self) -> Path:
        """This file holds the run's resolved settings."""
        resolved = self.root / _RESOLVED_CONFIG
        return resolved if resolved.exists() else self.root / "config.yaml"

    def log(self, process: str) -> Path:
        return self.root / "logs" / f"{process}.log"

    def steps_saved(self) -> list[Path]:
        """Returns the checkpoints, oldest first."""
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
            last = next(read_jsonl_backwards(self.metrics), {})["step"]
            return last == load_yaml(self.config)["grpo"]["steps"]
        return False

    def write_config(self, settings: dict[str, Any], source: Path) -> None:
        """Records the resolved settings. A config.yaml of the user's own is left as it is."""
        path = self.config
        if path.exists() and (path.samefile(source) or not _lists_every_section(path, settings)):
            path = self.root / _RESOLVED_CONFIG
        write_atomically(path, dump_yaml(settings))

    def check_unused(self) -> None:
        """Raises if the folder holds results. A failed start leaves none, so it does not count."""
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
        """Returns the whole rows written so far."""
        return list(read_jsonl(self.metrics))


def check_prefix(run: Path) -> str:
    """Returns how the folder of a live check begins. It is beside the run's, so on its disk."""
    return f"{run}.check-"


def write_model_step(model: Path, step: int) -> None:
    """Records which step a run's final model is of, as file times do not survive a copy."""
    (model / _MODEL_STEP).write_text(json.dumps({"step": step}))


def _lists_every_section(path: Path, settings: dict[str, Any]) -> bool:
    try:
        return load_yaml(path).keys() == settings.keys()
    except PacelineError:
        return False


def read_jsonl(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the whole rows of a JSONL file that may be growing, or not there yet."""
    if path.exists():
        with path.open("rb") as file:
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                yield _parse(path, line)


def read_jsonl_backwards(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the whole rows of a JSONL file, last first, reading only as far as is asked for."""
    if not path.exists():
        return
    with path.open("rb") as file:
        offset = file.seek(0, os.SEEK_END)
        rest, is_whole = b"", False
        while offset:
            size = min(offset, max(len(rest), 1 << 16))
            offset = file.seek(offset - size)
            lines = (file.read(size) + rest).split(b"\n")
            rest = lines.pop(0) if offset else b""
            for line in reversed(lines):
                if is_whole:  # What follows the last newline is not.
                    yield _parse(path, line)
                is_whole = True


def _parse(path: Path, line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            return row
    raise PacelineError(f"{path} is damaged: {line[:40]!r} begins no JSON object")
