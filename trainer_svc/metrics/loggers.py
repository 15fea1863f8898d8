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
    """A logger takes each step's metrics. Its calls may block."""

    def write(self, step: int, values: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class LoggerThread:
    """Opens, feeds and closes one logger on a thread of its own."""

    def __init__(self, name: str, open_logger: Callable[[], MetricLogger]) -> None:
        self._name, self._has_failed = name, False
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[open_logger], daemon=True)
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

    def _run(self, open_logger: Callable[[], MetricLogger]) -> None:
        try:
            logger = open_logger()
            while row := self._rows.get():
                values = {k: v for k, v in row.items() if k != "step" and v is not None}
                logger.write(row["step"], values)
            logger.close()
        except Exception as error:
            self._give_up(describe(error))

    def _give_up(self, cause: str) -> None:
        if not self._has_failed:
            log.warning("Giving up on %s (metrics.jsonl has every step): %s", self._name, cause)
        self._has_failed = True


class MetricLoggers:
    """Feeds the configured loggers. `step` is the last one that metrics.jsonl holds already."""

    def __init__(self, config: Config, step: int | None) -> None:
        folder, self._threads = RunFolder(config.run.dir), list[LoggerThread]()
        if config.insight.tensorboard:
            self._threads.append(LoggerThread("TensorBoard", lambda: TensorBoard(folder, step)))
        if config.insight.wandb:
            name = "Weights & Biases"
            self._threads.append(LoggerThread(name, lambda: WeightsAndBiases(config, step)))

    def send(self, row: dict[str, Any]) -> None:
        for thread in self._threads:
            thread.send(row)

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.close(max(deadline - time.monotonic(), 0.1))
