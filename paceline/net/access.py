"""Guards an HTTP server: by its key, or else by admitting only its OS user and its own pages."""

import base64
import contextlib
import hmac
from urllib.parse import urlsplit

from starlette.requests import Request

from paceline.net.address import is_loopback
from paceline.net.auth import is_insecure
from paceline.net.peers import is_own_user


class AccessError(Exception):
    """The caller is refused, with the HTTP status 401 or 403."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class HttpGuard:
    """Checks requests. With `as_password` the key may come as a browser sends it, by Basic auth."""

    def __init__(self, key: str | None, *, as_password: bool = False) -> None:
        self._key, self._as_password = key, as_password
        self._is_private = not (key or is_insecure())

    def check_site(self, http: Request) -> None:
        """Refuses other sites' pages. A foreign Host means a name that was pointed at loopback."""
        if not self._is_private:
            return
        port = _loopback_port(f"http://{http.headers.get('host', '')}")
        if port is None:
            cause = "the Host must be localhost or a loopback address"
            raise AccessError(403, f"with no API key, {cause}")
        if any(_loopback_port(origin) != port for origin in http.headers.getlist("origin")):
            raise AccessError(403, "with no API key, requests from another Origin are refused")

    def check_caller(self, http: Request) -> None:
        peer, local = http.scope.get("client"), http.scope.get("server")
        if self._is_private and not (peer and local and is_own_user(peer, local)):
            cause = "only the OS user who started this server may call it"
            raise AccessError(403, f"with no API key, {cause}")
        if self._key and not hmac.compare_digest(self._given_key(http), self._key.encode()):
            raise AccessError(401, "the API key is missing or wrong")

    def _given_key(self, http: Request) -> bytes:
        scheme, _, given = http.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme == b"Basic" and self._as_password:
            with contextlib.suppress(ValueError):
                return base64.b64decode(given).partition(b":")[2]
        return given if scheme == b"Bearer" else b""


def _loopback_port(url: str) -> int | None:
    """Returns the port of a URL on loopback, and None for any other."""
    try:
        parts = urlsplit(url)
        is_own = parts.scheme == "http" and is_loopback(parts.hostname or "")
        return (parts.port or 80) if is_own else None
    except ValueError:
        return None
