"""Decides who may call, by a token, mutual TLS or both. They come from the environment alone.

With neither, a service listens on loopback and admits only its own OS user.
"""

import hmac
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from paceline.errors import PacelineError
from paceline.net.address import is_loopback, split_address

MAX_TOKEN_LENGTH = 1024

_TOKEN, _TOKEN_FILE, _API_KEY = "PACELINE_TOKEN", "PACELINE_TOKEN_FILE", "PACELINE_API_KEY"
_TEACHER_KEY = "PACELINE_TEACHER_API_KEY"
_TLS_FILES = "PACELINE_TLS_CA", "PACELINE_TLS_CERT", "PACELINE_TLS_KEY"

WITHOUT_SECRETS = dict.fromkeys([_TOKEN, _TOKEN_FILE, *_TLS_FILES, _API_KEY, _TEACHER_KEY], "")
"""Blanks the secrets for a child that runs users' code, which might print its environment."""


@dataclass(frozen=True)
class Tls:
    ca: Path
    certificate: Path
    key: Path
    name: str
    """What a server's certificate must name, if not the host that was dialled."""

    def check(self) -> None:
        """Raises if a file is unusable. gRPC would say only that it cannot bind or connect."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_verify_locations(self.ca)
        except ssl.SSLError:
            raise PacelineError(f"PACELINE_TLS_CA: {self.ca} holds no PEM certificate") from None
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except ssl.SSLError:
            raise PacelineError(
                "PACELINE_TLS_CERT and PACELINE_TLS_KEY must be a PEM certificate and its own "
                "key, with no password"
            ) from None


@dataclass(frozen=True)
class Credentials:
    """Holds the token and the certificates that a process presents and demands."""

    token: str = field(default="", repr=False)
    tls: Tls | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(f"[!-~]{{0,{MAX_TOKEN_LENGTH}}}", self.token):
            raise PacelineError(
                f"a token has at most {MAX_TOKEN_LENGTH} ASCII characters, and no spaces"
            )

    @classmethod
    def from_environment(cls) -> Self:
        """Reads the credentials. An empty variable counts as unset."""
        return cls(_token(), _tls())

    @property
    def authorization(self) -> str:
        return f"Bearer {self.token}"

    def admits(self, authorization: str) -> bool:
        """Checks the token alone, as a certificate is checked before there is any call."""
        given = authorization.encode(errors="replace")
        return not self.token or hmac.compare_digest(given, self.authorization.encode())


def is_insecure() -> bool:
    """Returns whether the user has chosen to let anyone call, on this machine or on the network."""
    return os.environ.get("PACELINE_INSECURE") == "1"


def check_exposure(address: str) -> Credentials:
    """Returns the credentials that guard `address`. Raises if it needs some and there are none."""
    credentials = Credentials.from_environment()
    is_guarded = credentials.token or credentials.tls or is_loopback(split_address(address)[0])
    if not is_guarded and not is_insecure():
        raise PacelineError(
            f"{address} is not a loopback address: set the same PACELINE_TOKEN on every machine, "
            "or set up mTLS, or set PACELINE_INSECURE=1 to let anyone on the network call"
        )
    return credentials


def api_key(host: str) -> str:
    """Returns the key that guards `paceline serve` or `view` on `host`. Raises if it is lacking."""
    key = os.environ.get(_API_KEY, "")
    if not (key or is_loopback(host) or is_insecure()):
        raise PacelineError(f"{host} is not loopback: set {_API_KEY} or PACELINE_INSECURE=1")
    return key


def _token() -> str:
    if not os.environ.get(_TOKEN_FILE):
        return os.environ.get(_TOKEN, "").strip()
    if os.environ.get(_TOKEN):
        raise PacelineError(f"set {_TOKEN} or {_TOKEN_FILE}, not both")
    if not (token := _read(_TOKEN_FILE).decode(errors="replace").strip()):
        raise PacelineError(f"{_TOKEN_FILE} names an empty file")
    return token


def _tls() -> Tls | None:
    missing = [name for name in _TLS_FILES if not os.environ.get(name)]
    if len(missing) == len(_TLS_FILES):
        return None
    if missing:
        raise PacelineError(f"mTLS also needs {' and '.join(missing)}")
    for name in _TLS_FILES:
        _read(name)
    ca, certificate, key = (Path(os.environ[name]) for name in _TLS_FILES)
    tls = Tls(ca, certificate, key, os.environ.get("PACELINE_TLS_NAME", ""))
    tls.check()
    return tls


def _read(variable: str) -> bytes:
    try:
        with open(os.environ[variable], "rb") as file:
            return file.read(2 * MAX_TOKEN_LENGTH)
    except OSError as error:
        # Not the path: it may be the secret itself, put into the wrong variable.
        raise PacelineError(f"cannot read the file in {variable}: {error.strerror}") from None
