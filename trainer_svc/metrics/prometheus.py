"""Exposes the run's status and latest metrics to Prometheus."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from paceline.v1 import trainer_pb2 as pb

_PREFIX = "paceline_trainer_"
_SUMS = {
    "tokens/completion": ("tokens", "Sampled tokens in finished steps."),
    "time/step": ("step_seconds", "The time of finished steps."),
    "time/exposed_generation": ("wait_seconds", "How much of it was spent waiting for rollouts."),
}


class TrainerCollector(Collector):
    """Builds the trainer's gauges and counters anew for each scrape."""

    def __init__(self, status: Callable[[], pb.GetStatusResponse]) -> None:
        self._status, self._sums = status, dict.fromkeys(_SUMS, 0.0)
        self._latest: dict[str, Any] = {}

    def add_row(self, row: dict[str, Any]) -> None:
        """Takes in a step's metrics. An evaluation's figures stand until the next one."""
        self._latest = {k: v for k, v in self._latest.items() if k.startswith("eval/")} | row
        for key in self._sums:
            self._sums[key] += row.get(key) or 0

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        serving = [r for r in status.replicas if r.HasField("version")]
        for name, meaning, value in (
            ("step", "The last finished step.", status.version),
            ("steps", "The step at which the run ends.", status.steps),
            ("paused", "1 while the run is paused.", status.state == pb.RUN_STATE_PAUSED),
            ("waiting_prompts", "Submitted prompts not yet sent out.", status.waiting_prompts),
            ("replicas", "Replicas that hold weights.", len(serving)),
        ):
            yield GaugeMetricFamily(_PREFIX + name, meaning, value)
        for key, (name, meaning) in _SUMS.items():
            yield CounterMetricFamily(_PREFIX + name, meaning, self._sums[key])
        versions, groups = {r.name: r.version for r in serving}, {r.name: r.groups for r in serving}
        yield _labelled("replica_version", "The version that a replica holds.", "replica", versions)
        yield _labelled("replica_groups", "A replica's groups in flight.", "replica", groups)
        yield _labelled("metric", "The last row of metrics.jsonl.", "name", self._latest)


def _labelled(name: str, meaning: str, label: str, values: dict[str, Any]) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], math.nan if value is None else value)
    return family
