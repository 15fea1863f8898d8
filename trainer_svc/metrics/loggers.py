"""Copies the metrics to other tools. Whatever goes wrong with one, the run goes on."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from paceline.config import Config
from paceline.errors import describe
from paceline.run_folder import RunFolder
from trainer_svc.metrics.tensorboard import TensorBoard
from trainer_svc.metrics.wandb import WeightsAndBiases

log = logging.getLogger(__name__)

MAX_ROWS_BEHIND = 10_000
CLOSE_SECONDS = 20


class MetricLogger(Protocol):
    def write(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class Feeder:
    """Opens, feeds and closes one sink on a thread of its own."""

    def __init__(self, name: str, open_sink: Callable[[], MetricLogger]) -> None:
        self._name, self._has_failed = name, False
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[open_sink], daemon=True)
        self._thread.start()

    def send(self, row: dict[str, Any]) -> None:
        if self._rows.qsize() >= MAX_ROWS_BEHIND:
            self._give_up(f"it is {MAX_ROWS_BEHIND:,} steps behind")
        if not self._has_failed:
            self._rows.put(row)

    def close(self, seconds: float) -> None:
        self._rows.put(None)
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._give_up("it did not finish in time")

    def _run(self, open_sink: Callable[[], MetricLogger]) -> None:
        try:
            sink = open_sink()
            while row := self._rows.get():
                values = {k: v for k, v in row.items() if k != "step" and v is not None}
                sink.write(row["step"], values)
            sink.close()
        except Exception as error:
            self._give_up(describe(error))

    def _give_up(self, cause: str) -> None:
        if not self._has_failed:
            log.warning("Giving up on %s (metrics.jsonl has every step): %s", self._name, cause)
        self._has_failed = True


class MetricLoggers:
    def __init__(self, config: Config, step: int | None) -> None:
        """`step` is the last one that metrics.jsonl holds already."""
        folder, self._feeders = RunFolder(config.run.dir), list[Feeder]()
        if config.insight.tensorboard:
            self._feeders.append(Feeder("TensorBoard", lambda: TensorBoard(folder, step)))
        if config.insight.wandb:
            self._feeders.append(Feeder("Weights & Biases", lambda: WeightsAndBiases(config, step)))

    def send(self, row: dict[str, Any]) -> None:
        for feeder in self._feeders:
            feeder.send(row)

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for feeder in self._feeders:
            feeder.close(max(deadline - time.monotonic(), 0.1))
