"""Notes what the trainer and each replica did when, for timeline.jsonl."""

import time
from collections.abc import AsyncIterator
from typing import Any, Literal

from paceline.types import Group
from trainer_svc.fleet.router import ReplicaHandle

Phase = Literal["wait", "learn", "refit", "save", "eval"]


class Timeline:
    def __init__(self) -> None:
        self._origin, self._zero = round(time.time(), 3), time.monotonic()
        self._phase: tuple[Phase, float] | None = None
        self._spans: list[list[Any]] = []
        self._groups: list[dict[str, Any]] = []
        self._gathered = 0.0

    def begin(self, phase: Phase | None) -> None:
        """Ends the trainer's current phase."""
        now = self._since_origin(time.monotonic())
        if self._phase and now > self._phase[1]:
            name, began = self._phase
            if self._spans and self._spans[-1][0] == name and self._spans[-1][2] == began:
                self._spans[-1][2] = now
            else:
                self._spans.append([name, began, now])
        self._phase = (phase, now) if phase else None

    async def waiting(self, groups: AsyncIterator[Group]) -> AsyncIterator[Group]:
        """The trainer waits until the next group comes, and learns until it asks for another."""
        self.begin("wait")
        async for group in groups:
            self.begin("learn")
            yield group
            self.begin("wait")
        self.begin("learn")
        self._gathered = self._since_origin(time.monotonic())

    def add_group(self, group: Group, replica: ReplicaHandle, began: float, held_out: bool) -> None:
        """`replica` took the prompt at `began`, on the monotonic clock, and has just answered."""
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
        """All that has ended since the last row."""
        self.begin(None)
        spans, groups, self._spans, self._groups = self._spans, self._groups, [], []
        header = {"step": step, "origin": self._origin, "replicas": replicas}
        return header | {"trainer": spans, "gathered": self._gathered, "groups": groups}

    def _since_origin(self, moment: float) -> float:
        return round(moment - self._zero, 3)
