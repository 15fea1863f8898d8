"""Guards a server that has no key: only its OS user may call, and not through a browser."""

from urllib.parse import urlsplit

from starlette.requests import Request

from paceline.net.address import is_loopback
from paceline.net.peers import is_own_user
from rollout_svc.openai.requests import ApiError


def check_site(http: Request) -> None:
    """Raises for a web page's request. A foreign Host means a name that was pointed at loopback."""
    port = _loopback_port(f"http://{http.headers.get('host', '')}")
    if port is None:
        raise ApiError(403, "with no API key, the Host must be localhost or a loopback address")
    if any(_loopback_port(origin) != port for origin in http.headers.getlist("origin")):
        raise ApiError(403, "with no API key, requests from another Origin are refused")


def check_user(http: Request) -> None:
    peer, local = http.scope.get("client"), http.scope.get("server")
    if not (peer and local and is_own_user(peer, local)):
        raise ApiError(403, "with no API key, only the OS user who started this server may call it")


def _loopback_port(url: str) -> int | None:
    """Returns the port of a URL on loopback, and None for any other."""
    try:
        parts = urlsplit(url)
        is_own = parts.scheme == "http" and is_loopback(parts.hostname or "")
        return (parts.port or 80) if is_own else None
    except ValueError:
        return None
