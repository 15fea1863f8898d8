import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from paceline.errors import PacelineError
from paceline.net import address
from paceline.net.address import checked_host, join_address, reachable_host, split_address
from paceline.net.server import Server


def test_a_port_for_later_is_free_and_not_one_that_the_kernel_hands_out(monkeypatch, tmp_path):
    monkeypatch.setattr(address, "_KERNEL_PORTS", kernels := tmp_path / "range")
    kernels.write_text("20050\t60999\n")
    with address.listen("127.0.0.1", taken := address.free_port("127.0.0.1")):
        ports = {address.free_port("127.0.0.1") for _ in range(500)}
    assert taken not in ports and all(20000 <= port < 20050 for port in ports)
    kernels.write_text("1024\t65535\n")  # None is left below them.
    assert address.free_port("127.0.0.1") >= 1024


def test_an_ipv6_address_is_bracketed_and_parsed_back():
    assert join_address("::1", 7000) == "[::1]:7000"
    assert split_address("[::1]:7000") == ("::1", 7000)


@pytest.mark.parametrize("text", ["::1:7000", "::1", "host", ":1", "a:65536", "unix:/a:1", "a b:1"])
def test_what_is_not_host_and_port_is_refused(text):
    with pytest.raises(ValueError, match="is not host:port"):
        split_address(text)


def test_an_advertised_host_is_one_that_can_be_dialled():
    assert [checked_host(host) for host in ("node-1", "[::1]")] == ["node-1", "::1"]
    for host in "node-1:7000", "0.0.0.0", "http://node-1":
        with pytest.raises(ValueError, match="without a port"):
            checked_host(host)


@pytest.mark.parametrize(
    ("resolved", "routed", "advertised"),
    [
        ("127.0.1.1", "eth1", "10.2.0.5"),
        ("127.0.1.1", "none", "10.1.0.5"),
        ("10.1.0.5", "eth1", "10.1.0.5"),
        ("10.9.9.9", "eth1", "10.2.0.5"),  # A stale entry, of no interface here.
    ],
)
def test_a_wildcard_is_advertised_as_an_address_of_the_network(
    monkeypatch, tmp_path, resolved, routed, advertised
):
    own = {"lo": "127.0.0.1", "down": "10.0.0.5", "usb": "169.254.0.5"}
    own |= {"eth0": "10.1.0.5", "eth1": "10.2.0.5"}
    addresses = {n: [SimpleNamespace(family=socket.AF_INET, address=a)] for n, a in own.items()}
    states = {name: SimpleNamespace(isup=name != "down") for name in own}
    (routes := tmp_path / "route").write_text(f"eth0\t0000010A\t0\n{routed}\t00000000\t0100020A\n")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved, 0))])
    monkeypatch.setattr(address, "_ROUTES", routes)
    assert reachable_host("0.0.0.0") == advertised
    assert reachable_host("10.1.0.5") == "10.1.0.5"


def test_an_explicit_address_wins(project):
    project.trainer("trainer.advertise=localhost")
    assert split_address(project.address)[0] == "localhost"
    assert project.status().steps == 4


async def test_a_taken_port_is_an_error_and_never_shared():
    first = Server("127.0.0.1:0")
    await first.start()
    with pytest.raises(PacelineError, match="is it taken"):
        Server(first.address)
    await first.stop()


def test_the_package_the_command_and_the_stubs_load_no_torch():
    modules = "paceline, paceline.launch.local, paceline.rewards, paceline.v1.trainer_pb2_grpc"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
