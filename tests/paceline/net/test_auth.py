import asyncio
import dataclasses

import grpc
import pytest

from paceline.errors import PacelineError, RefusedError
from paceline.net import rpc
from paceline.net.auth import Credentials, api_key, check_exposure
from paceline.net.channels import connect
from paceline.net.server import Server
from paceline.v1 import trainer_pb2, trainer_pb2_grpc
from rollout_svc import membership
from tests.support.guards import make_certificates, tls_of
from tests.support.models import configure
from trainer_svc.api import trainer
from trainer_svc.api.trainer import TrainerService
from trainer_svc.run_state import RunState


@pytest.fixture
def setenv(monkeypatch):
    return lambda env: [monkeypatch.setenv(name, str(value)) for name, value in env.items()]


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("theirs"))


@pytest.fixture
async def start_trainer(models):
    servers = []

    async def start():
        servers.append(server := Server("127.0.0.1:0"))
        server.add("TrainerService", TrainerService(RunState(configure(models())[0])))
        await server.start()
        return server.address

    yield start
    await asyncio.gather(*(server.stop() for server in servers))


def test_only_loopback_goes_unguarded_unless_the_user_opts_out(monkeypatch, setenv, ours, tmp_path):
    setenv({"PACELINE_TOKEN": "", "PACELINE_INSECURE": "0"})
    for address in "127.0.0.1:1", "[::1]:1", "localhost:1":
        check_exposure(address)
    (tmp_path / "token").write_text("secret\n")
    in_file = {"PACELINE_TOKEN_FILE": tmp_path / "token"}
    for env in {"PACELINE_INSECURE": 1}, {"PACELINE_TOKEN": "secret"}, ours, in_file:
        for address in "0.0.0.0:1", "[::]:1", "node-1:1":
            with pytest.raises(PacelineError, match="not a loopback address"):
                check_exposure(address)
        setenv(env)
        credentials = check_exposure("0.0.0.0:1")
        setenv(dict.fromkeys(env, ""))
    assert credentials.token == "secret" and "secret" not in repr(credentials)


def test_the_http_server_needs_a_key_of_its_own_beyond_loopback(setenv):
    setenv({"PACELINE_API_KEY": "", "PACELINE_INSECURE": "", "PACELINE_TOKEN": "secret"})
    assert api_key("127.0.0.1") == ""
    with pytest.raises(PacelineError, match="node-1 is not loopback: set PACELINE_API_KEY"):
        api_key("node-1")
    setenv({"PACELINE_INSECURE": 1})
    assert api_key("node-1") == ""
    setenv({"PACELINE_API_KEY": "key", "PACELINE_INSECURE": ""})
    assert api_key("node-1") == "key"


def test_broken_credentials_are_named_and_never_shown(setenv, ours, theirs, tmp_path):
    (empty := tmp_path / "empty").touch()
    for env, cause in [
        ({"PACELINE_TOKEN": "secret word"}, "no spaces"),
        ({"PACELINE_TOKEN": "secret" * 200}, "at most 1024"),
        ({"PACELINE_TOKEN": "secret", "PACELINE_TOKEN_FILE": empty}, "not both"),
        ({"PACELINE_TOKEN_FILE": empty}, "an empty file"),
        ({"PACELINE_TOKEN_FILE": "secret"}, "cannot read the file in PACELINE_TOKEN_FILE"),
        (ours | {"PACELINE_TLS_KEY": ""}, "also needs PACELINE_TLS_KEY"),
        (ours | {"PACELINE_TLS_CA": empty}, "holds no PEM certificate"),
        (ours | {"PACELINE_TLS_KEY": theirs["PACELINE_TLS_KEY"]}, "its own key"),
    ]:
        setenv(env)
        with pytest.raises(PacelineError, match=cause) as error:
            Credentials.from_environment()
        assert "secret" not in str(error.value).replace(str(tmp_path), "")
        setenv(dict.fromkeys(env, ""))


async def test_a_replica_that_could_never_join_does_not_keep_trying(
    start_trainer, setenv, ours, theirs
):
    setenv({"PACELINE_TOKEN": "right"})
    with_token = await start_trainer()
    setenv({"PACELINE_TOKEN": ""} | ours)
    with_tls = await start_trainer()
    setenv(dict.fromkeys(ours, ""))
    for address, env, cause in [
        (with_token, {}, "the token is missing"),
        (with_token, {"PACELINE_TOKEN": "wrong"}, "the token is wrong"),
        (with_token, ours, "does not use mTLS"),
        (with_tls, theirs, "not from PACELINE_TLS_CA"),
        (with_tls, ours | {"PACELINE_TLS_NAME": "other"}, "for another name"),
    ]:
        setenv(env)
        with pytest.raises(RefusedError, match=cause):
            await membership.register(address, "", patience=20)
        setenv(dict.fromkeys(env, ""))


async def test_with_both_guards_a_certificate_is_not_enough(start_trainer, setenv, ours):
    setenv(ours | {"PACELINE_TOKEN": "right"})
    address, codes = await start_trainer(), []
    for token in "right", "":
        async with connect(address, dataclasses.replace(tls_of(ours), token=token)) as channel:
            stub = trainer_pb2_grpc.TrainerServiceStub(channel)
            codes.append(await stub.GetStatus(trainer_pb2.GetStatusRequest(), timeout=30).code())
    assert codes == [grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED]


async def test_a_malformed_hello_is_an_invalid_argument(start_trainer):
    stub = trainer_pb2_grpc.TrainerServiceStub(connect(await start_trainer()))
    sound = {"name": "a", "address": "127.0.0.1:1"}
    changes = {"name": ""}, {"name": "a\nb"}, {"address": "unix:/a"}, {"transport": "post"}
    requests = [trainer_pb2.JoinRequest(hello=sound | change) for change in ({}, *changes)]
    requests.append(trainer_pb2.JoinRequest(heartbeat={}))
    codes = [await stub.Join([request], timeout=30).code() for request in requests]
    assert codes == [grpc.StatusCode.ABORTED] + [grpc.StatusCode.INVALID_ARGUMENT] * 5


async def test_a_call_past_a_limit_is_refused_at_once(start_trainer, monkeypatch):
    monkeypatch.setattr(trainer, "MAX_REPLICAS", 2)
    stub = trainer_pb2_grpc.TrainerServiceStub(connect(await start_trainer()))
    request = trainer_pb2.RegisterRequest(protocol=rpc.PROTOCOL)
    calls = [stub.Register(request, timeout=60) for _ in range(3)]  # They wait for the model.
    assert await next(asyncio.as_completed([call.code() for call in calls])) == (
        grpc.StatusCode.RESOURCE_EXHAUSTED
    )
    assert sum(call.cancel() for call in calls) == 2
