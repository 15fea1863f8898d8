"""A replica's Prometheus metrics."""

import math
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Summary

REGISTRY = CollectorRegistry()
_OURS: dict[str, Any] = {"namespace": "paceline_rollout", "registry": REGISTRY}

VERSION = Gauge("version", "The version that is served; NaN before the first.", **_OURS)
VERSION.set(math.nan)
GROUPS_RUNNING = Gauge("groups_running", "Groups being sampled or scored.", **_OURS)
GROUP_SECONDS = Histogram(
    "group_seconds",
    "From a prompt's arrival to its scored group.",
    buckets=[2.0**power for power in range(-2, 12)],
    **_OURS,
)
TOKENS = Counter("tokens", "Tokens in finished groups.", **_OURS)
REWARD_ERRORS = Counter("reward_errors", "Groups whose reward raised or timed out.", **_OURS)
REFIT_PAUSE_SECONDS = Summary("refit_pause_seconds", "Decoding stood still for a refit.", **_OURS)
