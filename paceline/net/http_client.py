"""Makes the HTTP clients of the built-in rewards and agents."""

import functools

import httpx

_tls_context = functools.cache(httpx.create_ssl_context)  # Each takes tens of milliseconds.


def http_client(base_url: str, headers: dict[str, str] | None = None) -> httpx.AsyncClient:
    """Returns a client that follows no redirect. Its caller sets the deadline."""
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(
        base_url=base_url, headers=headers, verify=_tls_context(), limits=limits, timeout=None
    )
