"""Who may be a rank."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.distributed import handshake
from paceline.net.auth import Credentials
from tests.support.guards import make_certificates, tls_of


def shake(leader, follower):
    """Returns each side's error, or the first bytes that it reads afterwards."""

    def run(connection, credentials, is_leader):
        with connection:
            connection.settimeout(60)
            try:
                handshake.authenticate(connection, credentials, is_leader=is_leader)
            except Exception as error:
                return str(error)
            connection.sendall(b"ok")
            return connection.recv(2)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        near = socket.create_connection(listener.getsockname())
        ends = [listener.accept()[0], near]
        return list(pool.map(run, ends, [leader, follower], [True, False]))


@pytest.mark.parametrize("token", ["", "secret"])
def test_ranks_with_the_same_token_are_linked(token):
    assert shake(Credentials(token), Credentials(token)) == [b"ok"] * 2


def test_both_ends_name_a_wrong_or_missing_token():
    assert shake(Credentials("a"), Credentials("b")) == ["it has another PACELINE_TOKEN"] * 2
    assert shake(Credentials("a"), Credentials()) == [
        "it uses no secret, and this rank a token",
        "it uses a token, and this rank no secret",
    ]


def test_both_ends_need_a_certificate_of_the_authority(tmp_path_factory):
    ours, theirs = (tls_of(make_certificates(tmp_path_factory.mktemp("tls"))).tls for _ in range(2))
    assert shake(Credentials("a", ours), Credentials("a", ours)) == [b"ok"] * 2
    trusting = type(ours)(ours.ca, theirs.certificate, theirs.key, "")
    for pair in (ours, trusting), (trusting, ours):
        for error in shake(*(Credentials(tls=tls) for tls in pair)):
            assert "not from PACELINE_TLS_CA" in error


def test_another_machine_needs_a_secret_unless_the_user_opts_out(monkeypatch):
    monkeypatch.setattr(handshake, "_is_here", lambda _: False)
    assert all("need a secret" in error for error in shake(Credentials(), Credentials()))
    assert shake(Credentials("a"), Credentials("a")) == [b"ok"] * 2
    monkeypatch.setenv("PACELINE_INSECURE", "1")
    assert shake(Credentials(), Credentials()) == [b"ok"] * 2
