"""Writes the metrics as TensorBoard's event files."""

import time

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from paceline.run_folder import RunFolder


class TensorBoard:
    """Starts a new event file with a purge step, and moves the events up to `step` into it.

    A purge step alone would leave stale points: TensorBoard's default loader ignores it.
    """

    def __init__(self, folder: RunFolder, step: int | None) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        earlier = sorted(folder.tensorboard.glob("events.out.tfevents.*.paceline"))
        path = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}.paceline"
        self._writer = RecordWriter(path.open("wb"))
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))
        for _ in range(2):  # TensorBoard skips a run's first purge, and older files have none.
            self._add(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
        if step is not None:
            events = (e for old in earlier for e in LegacyEventFileLoader(str(old)).Load())
            # A crash during an earlier move may have left a step in two files.
            history = {e.step: e for e in events if e.HasField("summary") and e.step <= step}
            for event in history.values():
                self._add(event)
        for old in earlier:
            old.write_bytes(b"")  # A running TensorBoard would stall on a deleted file.

    def write(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._add(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))

    def close(self) -> None:
        self._writer.close()

    def _add(self, event: Event) -> None:
        self._writer.write(event.SerializeToString())
        self._writer.flush()
