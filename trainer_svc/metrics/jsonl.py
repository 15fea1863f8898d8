"""metrics.jsonl, rollouts.jsonl and timeline.jsonl."""

import asyncio
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from paceline import storage
from paceline.run_folder import RunFolder
from paceline.types import Group
from refit.sender import Report
from trainer_svc.batching.batch import Batch
from trainer_svc.metrics.timeline import Timeline

log = logging.getLogger(__name__)

Metrics = dict[str, Any]

_WHOLE_ROW = re.compile(rb'\{"step": (\d+)[,}].*\n')


class RunRecorder:
    def __init__(self, folder: RunFolder, step: int | None) -> None:
        """Cuts the files back to `step`, or to nothing."""
        self._folder = folder
        _cut(folder.rollouts, step)
        _cut(folder.timeline, step)
        self.last_step = _cut(folder.metrics, step)
        """The last step that has its metrics, if any."""
        self.timeline = Timeline()
        self.listeners: list[Callable[[Metrics], None]] = []
        """Each is called with every row of metrics once it is written, and must not block."""
        self._pending: asyncio.Task[None] | None = None

    async def add_rollouts(self, batch: Batch) -> None:
        self.timeline.begin("save")
        await asyncio.to_thread(
            append_rows, self._folder.rollouts, rollout_rows(batch.step, batch.groups)
        )

    async def add_metrics(self, metrics: Metrics, refit: Report) -> None:
        """The row is written when the step's refit has ended. Training does not wait for that."""
        await self.flush()
        times = self.timeline.take_row(metrics["step"], metrics.get("fleet/replicas", 0))
        self._pending = asyncio.create_task(self._write(metrics, refit, times))

    async def flush(self) -> None:
        if self._pending:
            await self._pending

    async def _write(self, metrics: Metrics, refit: Report, times: dict[str, Any]) -> None:
        if metrics["step"]:
            await refit.settled.wait()
            metrics = metrics | {
                "time/refit": refit.seconds,
                "time/refit_pause": refit.pause_seconds,
                "refit/bytes": refit.bytes,
            }
        # JSON has no NaN or infinity.
        row = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        append_rows(self._folder.timeline, [times])
        append_rows(self._folder.metrics, [row])
        shown = ("reward/mean", "eval/reward", "lag/max", "time/step")
        figures = (f"{key} {row[key]:.3g}" for key in shown if row.get(key) is not None)
        log.info("Step %d: %s", row["step"], ", ".join(figures))
        for listener in self.listeners:
            listener(row)


def rollout_rows(step: int, groups: list[Group]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for completion in group.completions:
            turns = [
                {"context": turn.context.tolist(), "length": turn.length, "extends": turn.extends}
                for turn in completion.turns
            ]
            yield {
                "step": step,
                "prompt_id": group.prompt.id,
                "epoch": group.prompt.epoch,
                "prompt": group.prompt.row["prompt"],
                "prompt_tokens": turns[0]["context"] if turns else group.prompt.tokens.tolist(),
                "tokens": completion.tokens.tolist(),
                "logprobs": completion.logprobs.tolist(),
                "versions": completion.versions.tolist(),
                "completion": completion.text,
                "reward": completion.reward,
                "rewards": completion.scores,
                "finish_reason": completion.finish_reason,
                **({"turns": turns} if turns else {}),
            }


def append_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with storage.writing(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _cut(path: Path, step: int | None) -> int | None:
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
