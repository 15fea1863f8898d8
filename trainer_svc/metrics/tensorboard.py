"""Event files. TensorBoard's own writer is slow to import, and cannot cut a file back."""

import struct
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from paceline.run_folder import RunFolder

# A record is its data's length, that length's checksum, the data, and the data's checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


class TensorBoard:
    def __init__(self, folder: RunFolder, step: int | None) -> None:
        """Drops what was written after `step`, or everything."""
        folder.tensorboard.mkdir(exist_ok=True)
        for path in folder.tensorboard.glob("events.out.tfevents.*.paceline"):
            if step is None:
                path.unlink()
            else:
                _cut(path, step)
        # A new file, as a running TensorBoard keeps its offset in the old one.
        self._path = folder.tensorboard / f"events.out.tfevents.{time.time():.6f}.paceline"
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def write(self, step: int, values: dict[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._add(Event(wall_time=time.time(), step=step, summary=Summary(value=scalars)))

    def close(self) -> None:
        """Each event is on the disk already."""

    def _add(self, event: Event) -> None:
        data = event.SerializeToString()
        length = _LENGTH.pack(len(data))
        with self._path.open("ab") as file:
            file.write(length + _checksum(length) + data + _checksum(data))


def _cut(path: Path, step: int) -> None:
    """Drops later events and a torn last one."""
    with path.open("r+b") as file:
        size = 0
        while (length := file.read(_LENGTH.size)) and file.read(4) == _checksum(length):
            data = file.read(*_LENGTH.unpack(length))
            if len(file.read(4)) < 4 or Event.FromString(data).step > step:
                break
            size = file.tell()
        file.truncate(size)


def _remainder(value: int) -> int:
    for _ in range(8):
        value = (value >> 1) ^ (0x82F63B78 * (value & 1))
    return value


_REMAINDERS = [_remainder(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the format demands."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _REMAINDERS[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return _CHECKSUM.pack((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
