"""Serves the page and the JSON that it asks for, behind the guards of `paceline serve`."""

import asyncio
import json
import signal
import sqlite3
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from paceline.errors import PacelineError
from paceline.net import http
from paceline.net.access import AccessError, HttpGuard
from paceline.view.curves import compare
from paceline.view.groups import GroupKey, Query, find_groups, read_group
from paceline.view.run import Run

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With Trusted Types, the browser itself refuses to parse a string as HTML or as a script.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
Parameters = dict[str, str]


class App:
    """An ASGI app. No request names a file: the page's are read once, and runs go by name."""

    def __init__(self, runs: list[Run], key: str) -> None:
        self.runs = {run.name: run for run in runs}
        self._guard = HttpGuard(key, as_password=True)
        files = [*resources.files(__package__).joinpath("static").iterdir()]
        files.append(resources.files("paceline.report") / "charts.css")
        self._files = {
            f"/{file.name}".removesuffix("index.html"): (file.read_bytes(), kind)
            for file in files
            if (kind := _TYPES.get(PurePath(file.name).suffix))
        }
        self._api: dict[str, Callable[[Parameters], Any]] = {
            "/api/runs": lambda _: [run.status() for run in runs],
            "/api/groups": partial(self._ask, find_groups, Query),
            "/api/group": partial(self._ask, read_group, GroupKey),
            "/api/curves": self._curves,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(Request(scope))
        except AccessError as error:
            challenge = {"www-authenticate": 'Basic realm="Paceline", charset="UTF-8"'}
            response = PlainTextResponse(str(error), error.status, challenge)
        except ValidationError as error:
            first = error.errors()[0]
            response = PlainTextResponse(f"{first['loc'][0]}: {first['msg']}", 400)
        except PacelineError as error:
            response = PlainTextResponse(str(error), 400)
        except OSError as error:
            response = PlainTextResponse(f"cannot read the run: {error}", 500)
        except sqlite3.OperationalError as error:
            response = PlainTextResponse(f"cannot keep the index in TMPDIR: {error}", 500)
        response.headers.update(_HEADERS)
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        self._guard.check_site(request)
        self._guard.check_caller(request)
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse("use GET", 405, {"allow": "GET, HEAD"})
        if (path := request.scope["path"]) in self._files:
            content, kind = self._files[path]
            return Response(content, media_type=kind)
        if path not in self._api:
            return PlainTextResponse("there is no such page", 404)
        answer = await run_in_threadpool(self._api[path], dict(request.query_params))
        # Escaped to ASCII, as users' text may hold half a surrogate pair.
        return Response(json.dumps(answer), media_type="application/json")

    def _ask(self, answer: Any, question: type[Query | GroupKey], parameters: Parameters) -> Any:
        return self._run(parameters.pop("run", "")).ask(answer, question.model_validate(parameters))

    def _run(self, name: str) -> Run:
        if name not in self.runs:
            raise PacelineError(f"no run is named {name!r:.200}")
        return self.runs[name]

    def _curves(self, parameters: Parameters) -> dict[str, Any]:
        """Charts the metrics whose names hold one of the words in `metrics`, or all of them."""
        names = parameters.get("runs", "").splitlines() or self.runs
        curves = [self._run(name).curves.latest() for name in names]
        return compare(curves, parameters.get("metrics", "").lower().split() or [""])


async def serve(app: App, host: str, port: int) -> None:
    """Returns after SIGTERM or Ctrl-C."""
    listener, url = http.listen(host, port)
    stop = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with http.serving(app, listener, grace=1):
        print(f"Viewing {', '.join(app.runs)} at {url}", flush=True)
        await stop.wait()
    for run in app.runs.values():
        run.close()
