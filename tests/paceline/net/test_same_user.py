"""With no token or key, a listener admits its own OS user alone."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

import grpc
import httpx
import pytest

from paceline.distributed import handshake
from paceline.net import address, http, peers
from paceline.net.auth import Credentials
from paceline.net.channels import connect
from paceline.net.server import Server
from rollout_svc.openai.app import App
from rollout_svc.openai.requests import ApiError
from tests.support.guards import every_rpc
from tests.support.models import configure
from trainer_svc.api.trainer import TrainerService
from trainer_svc.run_state import RunState

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
ROUTES = [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")]

# The imports come first, as the other user may not be able to read this Python's files.
CLIENT = """
import encodings.idna, http.client, os, socket, sys, grpc, grpc._channel
os.setuid(int(sys.argv[1]))
kind, host, port, *rest = sys.argv[2:]
if kind == "grpc":
    channel = grpc.insecure_channel(f"{host}:{port}", [("grpc.enable_http_proxy", 0)])
    for rpc in rest:
        call = channel.stream_stream(rpc)(iter([b""]), timeout=30)
        try:
            print("OK" if next(call) is not None else "")
        except grpc.RpcError as error:
            print(error.code().name)
elif kind == "http":
    connection = http.client.HTTPConnection(host, int(port), timeout=30)
    connection.request("GET", rest[0], headers=dict(zip(rest[1::2], rest[2::2])))
    print(connection.getresponse().status)
else:
    with socket.create_connection((host, int(port)), 30) as connection:
        connection.recv(1)
sys.stdout.flush()
os._exit(0)  # With a stream still open, gRPC can hang as Python exits.
"""
STRANGER = 54321


def command(*arguments):
    return [sys.executable, "-c", CLIENT, *map(str, [STRANGER, *arguments])]


async def call(*arguments):
    words = command(*arguments)
    return (await asyncio.to_thread(subprocess.check_output, words, text=True, timeout=60)).split()


def listen(host):
    try:
        listener = address.listen(host)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    listener.settimeout(60)
    return listener


@pytest.fixture(params=["sock_diag", "proc"])
def kernel(request, monkeypatch):
    def unsupported(*_):
        raise OSError

    if request.param == "proc":
        monkeypatch.setattr(peers, "_user_by_netlink", unsupported)


@pytest.mark.parametrize(("host", "dialled"), ROUTES)
def test_an_open_socket_is_its_users_and_a_closed_one_is_nobodys(kernel, host, dialled):
    with listen(host) as listener:
        client = socket.create_connection((dialled, listener.getsockname()[1]))
        with listener.accept()[0] as accepted:
            ends = accepted.getpeername(), accepted.getsockname()
            assert peers.is_own_user(*ends)
            client.close()
            assert not peers.is_own_user(*ends)


def test_our_listener_on_the_peers_port_does_not_vouch_for_it(kernel):
    with listen("127.0.0.1") as ours, listen("127.0.0.1") as server:
        assert not peers.is_own_user(ours.getsockname(), server.getsockname())


@needs_root
@pytest.mark.parametrize(("host", "dialled"), ROUTES)
def test_another_users_socket_is_no_rank(kernel, host, dialled):
    with listen(host) as listener:
        words = command("tcp", dialled, listener.getsockname()[1])
        with subprocess.Popen(words), listener.accept()[0] as accepted:
            assert handshake._is_another_user(accepted)


@contextlib.asynccontextmanager
async def trainer(models, host="127.0.0.1"):
    server = Server(address.join_address(host, 0))
    server.add("TrainerService", TrainerService(RunState(configure(models())[0])))
    await server.start()
    yield server
    await server.stop()


@needs_root
async def test_another_user_may_call_health_and_nothing_else(models):
    async with trainer(models) as server:
        rpcs = await asyncio.to_thread(every_rpc, server.address, Credentials())
        codes = await call("grpc", server.host, server.port, *rpcs)
    assert len(rpcs) > 4
    assert [code == "UNAUTHENTICATED" for code in codes] == ["Health" not in rpc for rpc in rpcs]


STATUS = "/paceline.v1.TrainerService/GetStatus"


@pytest.mark.parametrize(("host", "dialled"), [*ROUTES, ("localhost", "localhost")])
async def test_the_owner_may_call_by_any_route(models, host, dialled):
    listen(host).close()
    async with (
        trainer(models, host) as server,
        connect(address.join_address(dialled, server.port)) as channel,
    ):
        assert await channel.unary_unary(STATUS)(b"", timeout=30).code() == grpc.StatusCode.OK


@needs_root
async def test_opting_out_admits_another_user(models, monkeypatch):
    monkeypatch.setenv("PACELINE_INSECURE", "1")
    async with trainer(models) as server:
        assert await call("grpc", server.host, server.port, STATUS) == ["OK"]


@contextlib.asynccontextmanager
async def loading(key=None):
    """Gives the port of a server that answers 503 to whoever it admits."""

    def backend(_):
        raise ApiError(503, "the model is loading")

    listener = listen("127.0.0.1")
    async with http.serving(App(backend, key, 1), listener, grace=1):
        yield listener.getsockname()[1]


@needs_root
@pytest.mark.parametrize(
    ("key", "path", "status"),
    [(None, "/v1/models", "403"), (None, "/health", "503"), ("key", "/v1/models", "503")],
)
async def test_another_user_needs_a_key_for_all_but_health(key, path, status):
    async with loading(key) as port:
        assert await call("http", "127.0.0.1", port, path, "Authorization", "Bearer key") == [
            status
        ]


@needs_root
async def test_another_user_cannot_name_the_owners_socket_as_its_own():
    async with loading() as port:
        with socket.create_connection(("127.0.0.1", port)) as owners:
            header = "X-Forwarded-For", address.join_address(*owners.getsockname())
            assert await call("http", "127.0.0.1", port, "/v1/models", *header) == ["403"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 503),
        ({"host": "localhost:9"}, 503),
        ({"host": "[::1]:9", "origin": "http://localhost:9"}, 503),
        ({"host": "site.example"}, 403),
        ({"host": "127.0.0.1.site.example"}, 403),
        ({"host": "[::1"}, 403),
        ({"origin": "https://site.example"}, 403),
        ({"origin": "http://localhost:9"}, 403),
        ({"origin": "null"}, 403),
    ],
)
async def test_a_keyless_server_refuses_a_foreign_host_or_origin(headers, status):
    async with loading() as port, httpx.AsyncClient(trust_env=False) as client:
        response = await client.get(f"http://127.0.0.1:{port}/v1/models", headers=headers)
    assert response.status_code == status
