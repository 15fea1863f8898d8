"""Opens the runs that the page shows, and does the work on each one's index on one thread."""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from paceline.config.yaml_io import load_yaml
from paceline.errors import PacelineError
from paceline.run_folder import RunFolder, read_jsonl_backwards
from paceline.view.curves import Curves
from paceline.view.index import Index

Question = TypeVar("Question")


class Run:
    """Answers questions between two blocks of the index, which the first question sets going."""

    def __init__(self, name: str, folder: RunFolder) -> None:
        self.name, self._folder = name, folder
        self.curves = Curves(folder.metrics, name)
        self._index, self._thread = Index(folder.rollouts), ThreadPoolExecutor(1)
        self._is_indexing = False

    def status(self) -> dict[str, Any]:
        """Returns the run's progress, and a `stamp` that changes whenever its records do."""
        status: dict[str, Any] = {"name": self.name, "step": 0, "stamp": []}
        with contextlib.suppress(PacelineError, LookupError, TypeError, ValueError):
            status["step"] = int(next(read_jsonl_backwards(self._folder.metrics), {})["step"])
        with contextlib.suppress(PacelineError, LookupError, TypeError, ValueError, OSError):
            settings = _settings(config := self._folder.config, config.stat().st_mtime)
            status["steps"] = int(settings["grpo"]["steps"])
            status["model"] = str(settings["model"]["name"])
        for path in self._folder.metrics, self._folder.rollouts:
            with contextlib.suppress(FileNotFoundError):
                status["stamp"] += [(stat := path.stat()).st_size, stat.st_mtime]
        return status

    def ask(self, answer: Callable[[Index, Question], Any], question: Question) -> Any:
        try:
            return self._thread.submit(answer, self._index, question).result()
        finally:
            self._thread.submit(self._start_indexing)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _start_indexing(self) -> None:
        if not self._is_indexing:
            self._index_a_block()

    def _index_a_block(self) -> None:
        self._is_indexing = False  # A block that fails stays unread, so the next question raises.
        if self._index.advance():
            self._is_indexing = True
            self._thread.submit(self._index_a_block)


@functools.lru_cache(256)
def _settings(path: Path, _changed_at: float) -> dict[str, Any]:
    """Parses a config once, as the page asks every second and YAML is slow."""
    return load_yaml(path)


def open_runs(paths: list[Path]) -> list[Run]:
    """Names each run by as much of its path as tells it from the others."""
    roots = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    for path in paths:
        folder = RunFolder(path)
        if not any(map(os.path.isfile, [folder.rollouts, folder.metrics, path / "config.yaml"])):
            cause = "it has no config.yaml" if os.path.isdir(path) else "it is no folder"
            raise PacelineError(f"{path} holds no run: {cause}")
    shared = os.path.commonpath([root.parent for root in roots])
    return [Run(str(root.relative_to(shared)), RunFolder(root)) for root in roots]
