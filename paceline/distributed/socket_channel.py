"""Carries messages between two ranks as JSON, with raw bytes beside it. Nothing is pickled."""

import contextlib
import dataclasses
import json
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from paceline.images import Image

T = TypeVar("T")
Fields = dict[str, Any]

_LENGTH = struct.Struct("<Q")
_MAX_BYTES = 16 << 30
_encoders: dict[type, Callable[[Any], Fields]] = {}
_decoders: dict[str, Callable[[Fields], Any]] = {}


def make_sendable(
    cls: type[T],
    encode: Callable[[T], Fields] | None = None,
    decode: Callable[[Fields], T] | None = None,
) -> None:
    """Lets a class cross between ranks. By default it goes as the fields of its dataclass."""
    _encoders[cls] = encode or _dataclass_fields
    _decoders[cls.__name__] = decode or (lambda fields: cls(**fields))


def _dataclass_fields(value: Any) -> Fields:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


make_sendable(frozenset, lambda items: {"items": list(items)}, lambda f: frozenset(f["items"]))
make_sendable(
    np.ndarray,
    lambda vector: {"data": vector.data, "dtype": vector.dtype.str},
    lambda fields: np.frombuffer(fields["data"], fields["dtype"]),
)
make_sendable(
    Image,
    lambda image: {"height": image.height, "width": image.width, "rgb": image.rgb},
    lambda fields: Image.raw(**fields),
)


class SocketChannel:
    """Connects to one other rank. Tuples arrive as lists, and bytes as bytearrays."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._sending = connection, threading.Lock()
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A rank may be idle for hours, so the deadline is the kernel's: two minutes of silence.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)

    def send(self, message: Any) -> None:
        """Sends one message. Any thread may call this."""
        buffers: list[memoryview] = []

        def encode(value: Any) -> Fields:
            for cls, to_fields in _encoders.items():
                if isinstance(value, cls):
                    return {"$type": cls.__name__, "fields": to_fields(value)}
            buffers.append(memoryview(value))
            return {"$bytes": buffers[-1].nbytes}

        text = json.dumps(message, default=encode).encode()
        with self._sending:
            for part in memoryview(_LENGTH.pack(len(text)) + text), *buffers:
                self._socket.sendall(part)

    def receive(self) -> Any:
        def decode(item: Fields) -> Any:
            if "$type" in item:
                return _decoders[item["$type"]](item["fields"])
            return self._read(item["$bytes"]) if "$bytes" in item else item

        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return json.loads(self._read(size), object_hook=decode)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> bytearray:
        if size > _MAX_BYTES:
            raise ConnectionError("the other side is no rank")
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection closed")
            rest = rest[count:]
        return data
