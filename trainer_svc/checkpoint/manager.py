"""Writes atomic, verified checkpoints in the background. docs/faults.md has the format."""

import asyncio
import contextlib
import json
import logging
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from paceline import storage
from paceline.errors import PacelineError, describe
from paceline.models.saving import save_index
from paceline.run_folder import RunFolder
from trainer_svc.learners.state_files import STEM
from trainer_svc.workers.learner_group import Captured, LearnerGroup

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_MANIFEST = "checkpoint.json"
DAMAGE = OSError, ValueError, KeyError, TypeError
"""What `verified` raises for a damaged checkpoint."""


@dataclass(frozen=True)
class CheckpointMetadata:
    """Holds all of a checkpoint but its tensors."""

    step: int
    metrics: dict[str, Any]  # The run may stop before it has written this step's row.
    ledger: dict[str, Any]
    checksum: str  # Of the version that this step published.
    identity: dict[str, Any]  # What a resume must not change, by the setting that decides it.
    config: dict[str, Any]  # With it, a checkpoint can be exported wherever it is moved.


class CheckpointManager:
    """Writes the checkpoints of a run folder, keeps the newest, and finds one to resume."""

    def __init__(self, folder: RunFolder, keep: int) -> None:
        self._folder, self._keep = folder, keep
        self._writing: asyncio.Future[None] | None = None
        self.spared: set[int] = set()
        """The steps whose checkpoints are neither deleted nor counted among those to keep."""

    def newest(self) -> CheckpointMetadata | None:
        """Returns what `restore` will, unless it finds damage. It reads no tensors."""
        for path in reversed(saved := self._folder.steps_saved()):
            with contextlib.suppress(*DAMAGE):
                return verified(path, lambda *_: "")
        if saved:
            raise self._all_damaged()
        return None

    def restore(self, learner: LearnerGroup) -> CheckpointMetadata:
        """Loads the newest checkpoint that is whole. Newer, damaged ones are set aside."""
        damaged = []
        for path in reversed(self._folder.steps_saved()):
            try:
                metadata = verified(path, learner.damage)
            except DAMAGE as error:
                log.warning("The checkpoint %s is damaged: %s", path, describe(error))
                damaged.append(path)
                continue
            for bad in damaged:
                aside = bad.rename(bad.with_name(f"damaged_{bad.name}_{int(time.time())}"))
                log.warning("Falling back to %s; the damaged one is now %s", path.name, aside.name)
            learner.restore(path)
            return metadata
        raise self._all_damaged()

    def write(self, metadata: CheckpointMetadata, captured: Captured) -> None:
        """Starts writing in the background. Call `flush` before the next capture."""
        self._writing = asyncio.ensure_future(asyncio.to_thread(self._write, metadata, captured))

    def check(self) -> None:
        """Raises if the write in the background has failed."""
        if self._writing and self._writing.done():
            self._writing.result()

    async def flush(self) -> None:
        if self._writing:
            await self._writing

    def _write(self, metadata: CheckpointMetadata, captured: Captured) -> None:
        for leftover in self._folder.checkpoints.glob(".step_*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with storage.atomic_folder(self.path(metadata.step)) as partial:
            file_of, crcs = dict[str, str](), dict[str, int]()
            for rank_files, rank_crcs in reversed(captured(partial)):
                file_of |= rank_files
                crcs |= rank_crcs
            if lost := [name for name in crcs if not (partial / name).exists()]:
                raise PacelineError(f"{lost[0]} is not in {partial}: all ranks must share run.dir")
            save_index(partial, file_of, STEM)
            crcs |= {p.name: storage.crc(p) for p in partial.iterdir() if p.name not in crcs}
            body = asdict(metadata) | {"files": crcs}
            manifest = {"format_version": FORMAT_VERSION, "crc32": _crc_of(body), **body}
            (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            # A checkpoint vouches for the rows up to its step.
            storage.fsync(self._folder.metrics)
            storage.fsync(self._folder.rollouts)
        log.info("Wrote the checkpoint of step %d", metadata.step)
        spared = {self.path(step) for step in self.spared.copy()}
        for old in [one for one in self._folder.steps_saved() if one not in spared][: -self._keep]:
            with storage.writing(old):
                storage.remove_folder(old)

    def path(self, step: int) -> Path:
        return self._folder.checkpoints / f"step_{step}"

    def _all_damaged(self) -> PacelineError:
        return PacelineError(f"every checkpoint in {self._folder.checkpoints} is damaged")


def verified(
    path: Path, damage: Callable[[Path, dict[str, int]], str] = storage.damage
) -> CheckpointMetadata:
    """Returns a checkpoint's metadata, once each of its files has passed its checksum."""
    body = dict(json.loads((path / _MANIFEST).read_bytes()))
    if (version := body.pop("format_version")) > FORMAT_VERSION:
        raise PacelineError(
            f"{path} has format {version}, from a newer Paceline: upgrade to open it"
        )
    if body.pop("crc32") != _crc_of(body):
        raise ValueError(f"{_MANIFEST} fails its checksum")
    crcs = body.pop("files")
    # The index is small, and would put each rank's share of the other files off by one.
    small = {name: crcs.pop(name) for name in list(crcs) if name.endswith(".json")}
    if problem := storage.damage(path, small) or damage(path, crcs):
        raise ValueError(problem)
    return CheckpointMetadata(**body)


def _crc_of(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
