"""Credentials for tests, and calls to every RPC that a server lists."""

import re
import subprocess
from pathlib import Path

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from paceline.net.auth import Credentials, Tls
from paceline.net.channels import connect_blocking
from tests.conftest import ROOT

SECURITY_PAGE = ROOT / "docs/security.md"


def make_certificates(folder):
    """A new authority and certificate, by the manual's own commands. Returns their variables."""
    folder.mkdir(exist_ok=True)
    script = re.search(r"```sh\n(new=.*?)```", SECURITY_PAGE.read_text(), re.DOTALL)[1]
    printed = subprocess.run(
        ["bash", "-ec", script + "env"], cwd=folder, check=True, capture_output=True, timeout=60
    )
    return dict(re.findall(r"^(PACELINE_TLS_\w+)=(.*)", printed.stdout.decode(), re.MULTILINE))


def tls_of(env):
    files = (Path(env[f"PACELINE_TLS_{part}"]) for part in ("CA", "CERT", "KEY"))
    return Credentials(tls=Tls(*files, env["PACELINE_TLS_NAME"]))


def every_rpc(address, credentials):
    with connect_blocking(address, credentials) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = DescriptorPool(database)
        services = [pool.FindServiceByName(name) for name in database.get_services()]
        return [f"/{service.full_name}/{m.name}" for service in services for m in service.methods]


def first_answer(channel, rpc):
    """To an empty request. On the wire, every kind of call looks like a pair of streams."""
    call = channel.stream_stream(rpc)(iter([b""]), timeout=30)
    try:
        next(call)
    except grpc.RpcError as error:
        return error.code()
    finally:
        call.cancel()
    return grpc.StatusCode.OK
