"""Writes metrics.jsonl, rollouts.jsonl and timeline.jsonl."""

import asyncio
import json
import logging
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline import storage
from paceline.run_folder import RunFolder
from paceline.types import Group
from refit.sender import Report
from trainer_svc.batch import Batch
from trainer_svc.fleet.fleet import Fleet
from trainer_svc.metrics.timeline import Timeline

log = logging.getLogger(__name__)

Metrics = dict[str, Any]

_UNTRAINED = "filtered", "skipped", "failed", "solved"
_WHOLE_ROW = re.compile(rb'\{"step": (\d+)[,}].*\n')


@dataclass(frozen=True)
class RolloutStats:
    """Tells what it took to collect one step's batch."""

    filtered: list[Group]  # The flat groups that dynamic sampling replaced.
    waited_seconds: float
    outcomes: dict[str, int]  # The run's prompts so far, by what became of them.


@dataclass
class RunRecorder:
    """Measures each step, and appends it to the run folder's files."""

    folder: RunFolder
    fleet: Fleet
    timeline: Timeline
    listeners: Sequence[Callable[[Metrics], None]]
    """Each is called with every row of metrics once it is written, and must not block."""
    latest: Metrics  # Of the last finished step.
    logged_step: int | None  # The last step that metrics.jsonl held at the start.

    def __post_init__(self) -> None:
        self._pending: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._changed, self._is_closed = asyncio.Event(), False

    async def finish_step(self, batch: Batch, stats: Metrics, rollouts: RolloutStats) -> None:
        """Begins to write the step's rollouts, and makes its metrics the `latest`."""
        self.timeline.begin("save")
        await self.flush_rollouts()
        rows = rollout_rows(batch.step, batch.groups, batch.advantages)
        write = asyncio.to_thread(append_rows, self.folder.rollouts, rows)
        self._saving = asyncio.create_task(write)
        seconds = self.timeline.lap()
        self.latest = {
            "step": batch.step,
            **batch.metrics(rollouts.filtered),
            **stats,
            "time/step": seconds,
            "time/exposed_generation": rollouts.waited_seconds,
            "fleet/replicas": len(self.fleet.serving),
            **{f"prompts/{outcome}": rollouts.outcomes[outcome] for outcome in _UNTRAINED},
        }

    def log(self, refit: Report, scores: Awaitable[Metrics] | None = None) -> None:
        """Writes the latest step's row once its refit and evaluation have ended, in step order."""
        if self._pending and self._pending.done():
            self._pending.result()
        times = self.timeline.take_row(self.latest["step"], self.latest.get("fleet/replicas", 0))
        write = self._write(self._pending, self.latest, refit, scores, times)
        self._pending = asyncio.create_task(write)

    async def follow(self) -> AsyncIterator[Metrics]:
        """Yields every row until `close`. It reads the file, so a slow reader holds nobody up."""
        with self.folder.metrics.open("rb") as file:
            while True:
                if (line := file.readline()).endswith(b"\n"):
                    yield json.loads(line)
                    await asyncio.sleep(0)
                elif self._is_closed:
                    return
                else:
                    file.seek(file.tell() - len(line))
                    self._changed.clear()
                    await self._changed.wait()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def flush_rollouts(self) -> None:
        if self._saving:
            await asyncio.shield(self._saving)  # An operator's call may be cancelled.

    async def flush(self) -> None:
        await self.flush_rollouts()
        if self._pending:
            await asyncio.shield(self._pending)

    async def _write(
        self,
        previous: asyncio.Task[None] | None,
        metrics: Metrics,
        refit: Report,
        scores: Awaitable[Metrics] | None,
        times: dict[str, Any],
    ) -> None:
        if previous:
            await previous
        if scores:
            metrics = metrics | await scores
        await self.flush_rollouts()  # Whoever reads a step's metrics finds its rollouts.
        if metrics["step"]:
            await refit.settled.wait()
            metrics = metrics | {
                "time/refit": refit.seconds,
                "time/refit_pause": refit.pause_seconds,
                "refit/bytes": refit.bytes,
            }
        # JSON has no NaN or infinity.
        row = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        append_rows(self.folder.timeline, [times])
        append_rows(self.folder.metrics, [row])
        self._changed.set()
        shown = ("reward/mean", "eval/reward", "lag/max", "time/step")
        figures = (f"{key} {row[key]:.3g}" for key in shown if row.get(key) is not None)
        log.info("Step %d: %s", row["step"], ", ".join(figures))
        for listener in self.listeners:
            listener(row)


def rollout_rows(
    step: int, groups: list[Group], advantages: Sequence[Sequence[float | None]] = ()
) -> Iterator[dict[str, Any]]:
    """Yields a row for each completion. The order of the keys lets `paceline view` skip arrays."""
    for number, group in enumerate(groups):
        prompt = group.prompt
        for index, completion in enumerate(group.completions):
            turns = [
                {"context": turn.context.tolist(), "length": turn.length, "extends": turn.extends}
                for turn in completion.turns
            ]
            optional = {
                "extra": completion.extra,
                "messages": json.loads(completion.messages_json or "[]"),
                "turns": turns,
            }
            yield {
                "step": step,
                "environment": prompt.environment,
                "prompt_id": prompt.id,
                "epoch": prompt.epoch,
                "prompt": prompt.row["prompt"],
                "answer": prompt.row.get("answer"),
                "prompt_tokens": turns[0]["context"] if turns else prompt.tokens.tolist(),
                "tokens": completion.tokens.tolist(),
                "logprobs": completion.logprobs.tolist(),
                "versions": completion.versions.tolist(),
                "completion": completion.text,
                "reward": completion.reward,
                "rewards": completion.scores,
                "advantage": advantages[number][index] if advantages else None,
                "finish_reason": completion.finish_reason,
                **{key: value for key, value in optional.items() if value},
            }


def append_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with storage.writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def truncate_records(folder: RunFolder, step: int | None) -> int | None:
    """Cuts the files back to `step`, or to nothing. Returns the last step that has metrics."""
    _truncate(folder.rollouts, step)
    _truncate(folder.timeline, step)
    return _truncate(folder.metrics, step)


def _truncate(path: Path, step: int | None) -> int | None:
    """Drops later rows and a torn last line. Returns the last step that is left."""
    size, last = 0, None
    with storage.writing(path), path.open("a+b") as file:
        file.seek(0)
        for line in file:
            if step is None or not (row := _WHOLE_ROW.match(line)) or int(row[1]) > step:
                break
            size, last = size + len(line), int(row[1])
        file.truncate(size)
    return last
