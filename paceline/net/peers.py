"""Asks the kernel which OS user holds the other end of a TCP connection on this machine."""

import ipaddress
import os
import socket
import struct
from pathlib import Path
from typing import Any, NamedTuple, Self

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
# From linux/inet_diag.h, each after a netlink header: inet_diag_req_v2 and inet_diag_msg.
_REQUEST = struct.Struct("=IHH8x BB2xI 2s2s16s16s4x8s")
_REPLY = struct.Struct("=4xH10x 4x 2x2s44x 12xII")
_PROC_NET = Path("/proc/net")


class _End(NamedTuple):
    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def of(cls, address: Any) -> Self:
        ip = ipaddress.ip_address(address[0].partition("%")[0])
        return cls(getattr(ip, "ipv4_mapped", None) or ip, address[1])

    def in_proc(self, table: str) -> str:
        packed = self.ip.packed
        if table == "tcp6" and self.ip.version == 4:
            packed = ipaddress.IPv6Address(f"::ffff:{self.ip}").packed
        words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed))
        return f"{words}:{self.port:04X}"


def is_own_user(peer: Any, local: Any) -> bool:
    """Returns whether this process's user holds the socket at `peer` that has dialled `local`.

    Both are (host, port, ...) tuples. A socket that is closed, or on another machine, has no user.
    """
    theirs, ours = _End.of(peer), _End.of(local)
    if theirs.ip.version != ours.ip.version:
        return False
    try:
        user = _user_by_netlink(theirs, ours)
    except OSError:  # Sandboxed kernels, such as gVisor, have no sock_diag.
        user = None
    if user is None:
        user = _user_by_proc(theirs, ours)
    return user == os.geteuid()


def _user_by_netlink(peer: _End, local: _End) -> int | None:
    """Looks one socket up by its hash, so the cost is the same however many are open."""
    family = socket.AF_INET if peer.ip.version == 4 else socket.AF_INET6
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    ports = peer.port.to_bytes(2), local.port.to_bytes(2)
    wanted = *ports, peer.ip.packed, local.ip.packed, _NO_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ALL_STATES, *wanted))
        reply = kernel.recv(8192, socket.MSG_DONTWAIT)  # The kernel answers within `send`.
    if len(reply) < _REPLY.size:
        return None
    kind, remote_port, user, inode = _REPLY.unpack_from(reply)
    # With no such connection, the kernel gives whatever listens on the peer's port. A closed
    # socket has no inode, and may pass for root's.
    return user if kind == _SOCK_DIAG_BY_FAMILY and remote_port == ports[1] and inode else None


def _user_by_proc(peer: _End, local: _End) -> int | None:
    for table in ("tcp", "tcp6") if peer.ip.version == 4 else ("tcp6",):
        try:
            rows = (_PROC_NET / table).read_text()
        except OSError:
            continue
        for rest in rows.split(f": {peer.in_proc(table)} {local.in_proc(table)} ")[1:]:
            _state, _queues, _timer, _retries, user, _timeout, inode, *_ = rest.split(maxsplit=7)
            if int(inode):
                return int(user)
    return None
