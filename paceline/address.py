"""`host:port` strings."""

import ipaddress
import socket


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not host:port")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def local_host_towards(address: str) -> str:
    """This machine's IP address on the route to `address`. No packet is sent."""
    host, port = split_address(address)
    # IPv4 first: a name such as localhost often has an IPv6 entry that nothing listens on.
    family, kind, _, _, peer = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(peer)
        return probe.getsockname()[0]
