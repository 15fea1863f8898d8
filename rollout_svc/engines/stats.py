"""Counts the engine's work, from which the simulator takes a decode step's cost."""

import threading

from paceline.v1 import rollout_pb2 as pb


class EngineStats:
    """Adds up decode steps, their tokens and their time. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._steps, self._tokens, self._seconds = 0, 0, 0.0

    def add(self, steps: int, tokens: int, seconds: float) -> None:
        with self._lock:
            self._steps += steps
            self._tokens += tokens
            self._seconds += seconds

    def take(self) -> pb.Decoding:
        """Returns the totals since the last call, and resets them."""
        with self._lock:
            steps, tokens, seconds = self._steps, self._tokens, self._seconds
            self._steps, self._tokens, self._seconds = 0, 0, 0.0
        return pb.Decoding(steps=steps, tokens=tokens, microseconds=round(seconds * 1e6))
