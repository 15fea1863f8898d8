"""Messages between two ranks: JSON, with bytes beside it. Nothing is pickled."""

import json
import socket
import struct
import threading
from typing import Any

_LENGTH = struct.Struct("<Q")
_MAX_BYTES = 16 << 30


class SocketChannel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._sending = connection, threading.Lock()
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A rank may be idle for hours, so the deadline is the kernel's: two minutes of silence.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)

    def send(self, message: Any) -> None:
        """From any thread. Bytes and contiguous arrays arrive as bytearrays."""
        blobs: list[memoryview] = []

        def aside(value: Any) -> dict[str, int]:
            blobs.append(memoryview(value))
            return {"$bytes": blobs[-1].nbytes}

        text = json.dumps(message, default=aside).encode()
        with self._sending:
            for part in memoryview(_LENGTH.pack(len(text)) + text), *blobs:
                self._socket.sendall(part)

    def receive(self) -> Any:
        def revive(item: dict[str, Any]) -> Any:
            return self._read(item["$bytes"]) if "$bytes" in item else item

        return json.loads(self._read(*_LENGTH.unpack(self._read(_LENGTH.size))), object_hook=revive)

    def close(self) -> None:
        try:
            self._socket.shutdown(socket.SHUT_RDWR)
        except OSError:
            return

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
