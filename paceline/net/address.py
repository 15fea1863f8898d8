"""Parses `host:port` strings, and finds this machine's addresses and free ports."""

import contextlib
import ipaddress
import random
import re
import socket
from pathlib import Path

BASE_URL = re.compile(r"https?://[^/@?#\s]+(/[^?#\s]*)?")
NO_BASE_URL = "expected http(s)://host/path, with no password or query, as a run stores its config"

_ADDRESS = re.compile(r"(?:\[([\w:.%-]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)
_ROUTES = Path("/proc/net/route")
_KERNEL_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


def split_address(address: str) -> tuple[str, int]:
    if not (match := _ADDRESS.fullmatch(address)) or int(match[3]) > 65535:
        hint = "; IPv6 goes in brackets, as in [::1]:7000" if "::" in address else ""
        raise ValueError(f"{address!r:.300} is not host:port{hint}")
    return match[1] or match[2], int(match[3])


def checked_host(host: str) -> str:
    """Returns `host` if it is a name or an IP address that others can dial, with no port."""
    host = host.strip("[]")
    with contextlib.suppress(ValueError):
        split_address(join_address(host, 0))
        if not is_wildcard(host) and (":" not in host or ipaddress.IPv6Address(host)):
            return host
    raise ValueError(f"{host!r} is not a host that others can dial; give it without a port")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def reachable_host(listen: str) -> str:
    """Returns where other machines reach a server that listens on the host `listen`.

    For a wildcard, that is the address of this machine's name, unless it is loopback, as on
    Debian. Then it is that of the default route's interface, or of any other. No packet is sent.
    """
    if not is_wildcard(listen):
        return listen
    import psutil  # Too slow for a health probe to import.

    families = (socket.AF_INET, socket.AF_INET6) if listen == "::" else (socket.AF_INET,)
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    named, routed = _own_name_resolved(), _default_interfaces()
    ranked = [
        (own.address not in named, name not in routed, own.family, own.address)
        for name, addresses in psutil.net_if_addrs().items()
        for own in addresses
        if own.family in families
        and name.partition(":")[0] in up
        and not (is_loopback(own.address) or ipaddress.ip_address(own.address).is_link_local)
    ]
    return min(ranked, key=lambda item: item[:-1])[-1] if ranked else "127.0.0.1"


def _own_name_resolved() -> set[object]:
    try:
        return {found[4][0] for found in socket.getaddrinfo(socket.gethostname(), None)}
    except (OSError, UnicodeError):
        return set()


def _default_interfaces() -> list[str]:
    routes = _ROUTES.read_text() if _ROUTES.exists() else ""
    return re.findall(r"^(\S+)\s+00000000\s", routes, re.MULTILINE)


def local_host_towards(address: str) -> str:
    """Returns this machine's IP address on the route to `address`. No packet is sent."""
    host, port = split_address(address)
    # IPv4 first: a name such as localhost often has an IPv6 entry that nothing listens on.
    family, kind, _, _, peer = min(socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM))
    with socket.socket(family, kind) as probe:
        probe.connect(peer)
        return probe.getsockname()[0]


def listen(host: str, port: int = 0, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=backlog)


def free_port(host: str) -> int:
    """Returns a port for a server that starts later, if possible below the kernel's ephemeral
    ports, as any socket may be given one of those meanwhile."""
    lowest = int(_KERNEL_PORTS.read_text().split()[0]) if _KERNEL_PORTS.exists() else 49152
    ports = range(20000, min(lowest, 30000))  # Kubernetes has its own from there on.
    for port in random.SystemRandom().sample(ports, min(len(ports), 100)):
        with contextlib.suppress(OSError), listen(host, port):
            return port
    with listen(host) as listener:
        return listener.getsockname()[1]
