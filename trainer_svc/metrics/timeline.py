"""Notes what the trainer and each replica did when, for timeline.jsonl."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, Literal

from paceline.types import Group
from trainer_svc.fleet.fleet import ReplicaHandle

Phase = Literal["wait", "learn", "refit", "save", "eval"]


class Timeline:
    """Collects the trainer's phases and the replicas' groups, and times each step."""

    def __init__(self) -> None:
        self._origin, self._zero = round(time.time(), 3), time.monotonic()
        self._phase: tuple[Phase, float] | None = None
        self._spans: list[list[Any]] = []
        self._groups: list[dict[str, Any]] = []
        self._gathered, self._lap_began = 0.0, time.monotonic()

    def begin(self, phase: Phase | None) -> None:
        """Ends the trainer's current phase, and begins `phase` unless it is None."""
        now = self._since_origin(time.monotonic())
        if self._phase and now > self._phase[1]:
            name, began = self._phase
            if self._spans and self._spans[-1][0] == name and self._spans[-1][2] == began:
                self._spans[-1][2] = now
            else:
                self._spans.append([name, began, now])
        self._phase = (phase, now) if phase else None

    def mark_batch_complete(self) -> None:
        self.begin("learn")
        self._gathered = self._since_origin(time.monotonic())

    def lap(self) -> float:
        """Returns the seconds since the last lap, without those in which the run was paused."""
        began, self._lap_began = self._lap_began, time.monotonic()
        return self._lap_began - began

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        self.begin(None)
        yield
        self.begin("learn")
        self._lap_began += time.monotonic() - began

    def add_group(self, group: Group, replica: ReplicaHandle, began: float, held_out: bool) -> None:
        """Records a group that has just arrived, and was sent at `began` on the monotonic clock."""
        self._groups.append({
            "replica": replica.name,
            "capacity": replica.capacity,
            "prompt_id": group.prompt.id,
            "held_out": held_out,
            "began": self._since_origin(began),
            "ended": self._since_origin(time.monotonic()),
            "prompt_tokens": len(group.prompt.tokens),
            "lengths": [len(completion.tokens) for completion in group.completions],
            "flat": group.is_flat,
            "decoding": group.decoding,
        })  # fmt: skip

    def take_row(self, step: int, replicas: int) -> dict[str, Any]:
        """Returns all that has ended since the last row."""
        self.begin(None)
        spans, groups, self._spans, self._groups = self._spans, self._groups, [], []
        header = {"step": step, "origin": self._origin, "replicas": replicas}
        return header | {"trainer": spans, "gathered": self._gathered, "groups": groups}

    def _since_origin(self, moment: float) -> float:
        return round(moment - self._zero, 3)
