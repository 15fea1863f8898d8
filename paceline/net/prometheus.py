"""Serves a service's metrics over HTTP, guarded as its calls are."""

import contextlib
import logging
import ssl
from collections.abc import AsyncIterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, make_asgi_app
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from paceline.net import http
from paceline.net.address import split_address
from paceline.net.auth import check_exposure

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64


@contextlib.asynccontextmanager
async def serving(address: str | None, metrics: Collector) -> AsyncIterator[None]:
    """Serves the metrics if there is an address. They are collected on the event loop."""
    if not address:
        yield
        return
    credentials, registry = check_exposure(address), CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)
    page = make_asgi_app(registry)
    refusal = PlainTextResponse("the token is wrong\n", 401, {"WWW-Authenticate": "Bearer"})

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(b"authorization", b"").decode("latin-1")
        await (page if credentials.admits(given) else refusal)(scope, receive, send)

    listener, url = http.listen(*split_address(address))
    options: dict[str, Any] = {"limit_concurrency": MAX_CONNECTIONS}
    if tls := credentials.tls:
        url = url.replace("http", "https", 1)
        options |= {"ssl_certfile": tls.certificate, "ssl_keyfile": tls.key}
        options |= {"ssl_ca_certs": str(tls.ca), "ssl_cert_reqs": ssl.CERT_REQUIRED}
    async with http.serving(app, listener, grace=1, **options):
        log.info("Prometheus metrics are at %s/metrics", url)
        yield
