"""Checkpoints: atomic, verified and written in the background. docs/faults.md has the format."""

import asyncio
import json
import logging
import shutil
import time
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.errors import PacelineError, describe
from paceline.models.files import host_copy, save_tensors, tensor_reader
from paceline.run_folder import RunFolder
from trainer_svc import storage
from trainer_svc.learners import Learner

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Progress:
    """All of a checkpoint but its tensors."""

    step: int
    metrics: dict[str, Any]
    """That step's, for a run that stopped before it wrote them."""
    ledger: dict[str, Any]
    checksum: str
    """Of the version that this step published."""
    identity: dict[str, Any]
    """What must not change between a run and its resume, by the setting that decides it."""
    config: dict[str, Any]
    """The run's settings, so that a checkpoint can be exported wherever it is moved."""


class Checkpoints:
    def __init__(self, folder: RunFolder, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._writing: asyncio.Future[None] | None = None

    def newest(self) -> Progress | None:
        """The newest checkpoint that is whole. Newer, damaged ones are set aside."""
        damaged = []
        for path in reversed(self._folder.steps_saved()):
            try:
                progress = verified(path)
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning("The checkpoint %s is damaged: %s", path, describe(error))
                damaged.append(path)
                continue
            for bad in damaged:
                aside = bad.rename(bad.with_name(f"damaged_{bad.name}_{int(time.time())}"))
                log.warning("Falling back to %s; the damaged one is now %s", path.name, aside.name)
            return progress
        if damaged:
            raise PacelineError(f"every checkpoint in {self._folder.checkpoints} is damaged")
        return None

    def restore(self, step: int, learner: Learner) -> None:
        """On the learner's thread."""
        read = tensor_reader(self._path(step), "state")
        learner.load_state(read)
        torch.set_rng_state(read("rng"))

    @staticmethod
    def capture(learner: Learner) -> dict[str, Tensor]:
        """On the learner's thread. Training waits for this copy alone."""
        return host_copy(learner.state()) | {"rng": torch.get_rng_state()}

    def write(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        """Returns at once. Call `flush` before the next capture."""
        self._writing = asyncio.ensure_future(asyncio.to_thread(self._write, progress, tensors))

    def check(self) -> None:
        """Raises if the write in the background has failed."""
        if self._writing and self._writing.done():
            self._writing.result()

    async def flush(self) -> None:
        if self._writing:
            await self._writing

    def _write(self, progress: Progress, tensors: dict[str, Tensor]) -> None:
        for leftover in self._folder.checkpoints.glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with storage.atomic_folder(self._path(progress.step)) as partial:
            save_tensors(partial, tensors, "state")
            body = asdict(progress) | {"files": {p.name: _crc(p) for p in partial.iterdir()}}
            manifest = {"format_version": FORMAT_VERSION, "crc32": _crc_of(body), **body}
            (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            # A checkpoint vouches for the rows up to its step.
            storage.sync(self._folder.metrics)
            storage.sync(self._folder.rollouts)
        log.info("Wrote the checkpoint of step %d", progress.step)
        for old in self._folder.steps_saved()[: -self._keep]:
            with storage.writing(old):
                storage.remove_folder(old)

    def _path(self, step: int) -> Path:
        return self._folder.checkpoints / f"step_{step}"


def verified(path: Path) -> Progress:
    body = dict(json.loads((path / _MANIFEST).read_bytes()))
    if (version := body.pop("format_version")) > FORMAT_VERSION:
        raise PacelineError(
            f"{path} has format {version}, from a newer Paceline: upgrade to open it"
        )
    if body.pop("crc32") != _crc_of(body):
        raise ValueError(f"{_MANIFEST} fails its checksum")
    for name, expected in body.pop("files").items():
        if _crc(path / name) != expected:
            raise ValueError(f"{name} fails its checksum")
    return Progress(**body)


def _crc_of(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(16 << 20):
            crc = zlib.crc32(block, crc)
    return crc
