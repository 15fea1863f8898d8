"""Has both ends of a link between two ranks prove that they hold the run's secret."""

import hmac
import os
import socket
import ssl

from paceline.errors import PacelineError, first_line
from paceline.net.address import is_loopback
from paceline.net.auth import Credentials, Tls, is_insecure
from paceline.net.peers import is_own_user

_NONCE_BYTES = 32
_GUARDS = ["no secret", "a token", "mTLS", "a token and mTLS"]


def authenticate(connection: socket.socket, credentials: Credentials, *, is_leader: bool) -> None:
    """Raises unless the other end has the same credentials. What follows is not encrypted."""
    if is_leader and _is_another_user(connection):
        raise PacelineError("it is another user's")
    guard = bool(credentials.token) + 2 * bool(credentials.tls)
    if not (guard or _is_here(connection) or is_insecure()):
        raise PacelineError(
            "ranks on several machines need a secret: set the same PACELINE_TOKEN on each, or set "
            "up mTLS, or set PACELINE_INSECURE=1 to let anyone on the network pose as a rank"
        )
    nonce = os.urandom(_NONCE_BYTES)
    connection.sendall(bytes([guard]) + nonce)
    other_guard, other_nonce = _read(connection, 1)[0], _read(connection, _NONCE_BYTES)
    if other_guard != guard:
        other = _GUARDS[other_guard] if other_guard < len(_GUARDS) else "another protocol"
        raise PacelineError(f"it uses {other}, and this rank {_GUARDS[guard]}")
    if credentials.tls:
        _exchange_certificates(connection, credentials.tls, is_leader)
    if credentials.token:
        _exchange_proofs(connection, credentials.token, nonce, other_nonce, is_leader)


def _exchange_proofs(
    connection: socket.socket, token: str, nonce: bytes, other_nonce: bytes, is_leader: bool
) -> None:
    """Keeps the token off the wire. The leader goes last, so a stranger gets nothing to crack."""
    own = hmac.digest(token.encode(), bytes([is_leader]) + nonce + other_nonce, "sha256")
    expected = hmac.digest(token.encode(), bytes([not is_leader]) + other_nonce + nonce, "sha256")
    if not is_leader:
        connection.sendall(own)
    is_proven = hmac.compare_digest(_read(connection, len(own)), expected)
    if is_leader:
        connection.sendall(own if is_proven else bytes(len(own)))
    if not is_proven:
        raise PacelineError("it has another PACELINE_TOKEN")


def _exchange_certificates(connection: socket.socket, tls: Tls, is_leader: bool) -> None:
    """Leaves TLS after its handshake, as a TLS socket cannot send and receive on two threads."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_leader else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(tls.ca)
    context.load_cert_chain(tls.certificate, tls.key)
    try:
        with context.wrap_socket(connection.dup(), server_side=is_leader) as secured:
            secured.sendall(b"!")  # A client learns only by reading that it was refused.
            _read(secured, 1)
            secured.unwrap()
    except OSError as error:
        raise PacelineError(
            f"one of the two certificates is not from PACELINE_TLS_CA ({first_line(error)})"
        ) from None


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("it hung up")
        data += more
    return data


def _is_here(connection: socket.socket) -> bool:
    peer = connection.getpeername()[0]
    return is_loopback(peer) or peer == connection.getsockname()[0]


def _is_another_user(connection: socket.socket) -> bool:
    """Returns False for a peer on another machine, as only this one's users can be told apart."""
    ends = connection.getpeername(), connection.getsockname()
    return _is_here(connection) and not is_insecure() and not is_own_user(*ends)
