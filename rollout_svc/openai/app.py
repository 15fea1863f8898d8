"""The HTTP routes of the OpenAI front, with their guards and limits."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.errors import PacelineError, describe
from paceline.images import Image
from paceline.net.access import AccessError, HttpGuard
from rollout_svc.engines.runner import WrongVersionError
from rollout_svc.inference.generator import Output, TooLongError
from rollout_svc.openai.backend import Backend
from rollout_svc.openai.replies import Reply
from rollout_svc.openai.requests import (
    MAX_CHOICES,
    ApiError,
    ChatRequest,
    Common,
    CompletionRequest,
)
from rollout_svc.openai.response_events import ResponseReply
from rollout_svc.openai.responses import parse_as_chat
from rollout_svc.openai.sources import Allowed

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 << 20
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20
_BODY_SECONDS = 60
_SEND_SECONDS = 120
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

Parse = Callable[[bytes], Common]
AnyReply = Reply | ResponseReply


class App:
    """An ASGI app. `backend` gets what comes before /v1 in a path, and may raise an ApiError."""

    def __init__(
        self,
        backend: Callable[[str], Backend],
        api_key: str | None,
        max_queue: int,
        allowed: Allowed | None = None,
    ) -> None:
        self._backend, self._guard, self._max_queue = backend, HttpGuard(api_key), max_queue
        self._allowed = allowed or Allowed()
        self.completions = 0
        """This counts the completions that are queued or being sampled."""
        post = partial(Route, methods=["POST"])
        routes = [
            Route("/health", self._health, methods=()),  # No list means any method.
            Route("/v1/models", _models, methods=()),
            Route("/v1/models/{name:path}", _models, methods=()),
            post("/v1/completions", partial(self._post, CompletionRequest.parse, Reply)),
            post("/v1/chat/completions", partial(self._post, ChatRequest.parse, Reply)),
            post("/v1/responses", partial(self._post, parse_as_chat, ResponseReply)),
        ]
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            http, prefix = Request(scope), ""
            self._guard.check_site(http)
            if scope["path"] != "/health":
                self._guard.check_caller(http)
                prefix = scope["path"].partition("/v1")[0]
            # With an app in the scope, the router raises its 404 and 405 instead of sending them.
            extra = {"app": self, "root_path": prefix, "backend": self._backend(prefix)}
            await self._router({**scope, **extra}, receive, send)
        except ClientDisconnect:
            return
        except Exception as error:
            failure = _as_api_error(error)
            headers = {"retry-after": "1"} if failure.status in (429, 503) else None
            await JSONResponse(failure.body, failure.status, headers)(scope, receive, send)

    async def _health(self, _: Request) -> JSONResponse:
        return JSONResponse({"status": "ok", "completions": self.completions})

    async def _post(self, parse: Parse, kind: type[AnyReply], http: Request) -> ASGIApp:
        backend = http.scope["backend"]
        limit = MAX_BODY_BYTES_WITH_IMAGES if backend.generator.spec.vision else MAX_BODY_BYTES
        request = parse(await _body(http, limit))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            work = asyncio.create_task(self._answer(backend, request, kind, send))
            gone = asyncio.ensure_future(receive())  # After the body, only a disconnect comes.
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
                if work.done() and work.result() is not None:
                    await JSONResponse(work.result())(scope, receive, send)
            finally:
                work.cancel()
                gone.cancel()

        return respond

    async def _answer(
        self, backend: Backend, request: Common, kind: type[AnyReply], send: Send
    ) -> Any:
        """Returns the reply, or None if it has been streamed."""
        count = request.n * (len(request.prompts) if isinstance(request, CompletionRequest) else 1)
        if count > (most := min(MAX_CHOICES, self._max_queue)):
            raise ApiError(400, f"a request may ask for {most} completions, not {count}", param="n")
        if self.completions + count > self._max_queue:
            raise ApiError(429, "the queue is full", "queue_full")
        self.completions += count
        try:
            images: tuple[Image, ...] = ()
            if isinstance(request, ChatRequest) and request.num_images:
                images = await asyncio.to_thread(backend.load_images, request, self._allowed)
            jobs = backend.prepare(request, images)
            reply = kind(request, backend.name, backend.tokenizer, jobs)
            streams = [backend.stream(job, n) for job in jobs for n in range(request.n)]
            async with contextlib.aclosing(_merged(streams)) as pieces:
                if request.stream:
                    return await _send_events(pieces, reply, send)
                outputs: dict[int, Output] = defaultdict(Output)
                async for index, piece in pieces:
                    outputs[index].extend(piece)
                return reply.whole(outputs)
        finally:
            self.completions -= count


async def _models(http: Request) -> JSONResponse:
    name, asked = http.scope["backend"].name, http.path_params.get("name")
    if http.method != "GET" or asked not in (None, name):
        raise HTTPException(404)
    model = {"id": name, "object": "model", "created": 0, "owned_by": "paceline"}
    return JSONResponse(model if asked else {"object": "list", "data": [model]})


Pieces = AsyncGenerator[tuple[int, Output], None]


async def _merged(streams: list[AsyncGenerator[Output, None]]) -> Pieces:
    coming = {asyncio.ensure_future(anext(stream)): n for n, stream in enumerate(streams)}
    try:
        while coming:
            for task in (await asyncio.wait(coming, return_when=asyncio.FIRST_COMPLETED))[0]:
                index, piece = coming.pop(task), task.result()
                if not piece.finish_reason:
                    coming[asyncio.ensure_future(anext(streams[index]))] = index
                yield index, piece
    finally:
        for task in coming:
            task.cancel()
        await asyncio.gather(*coming, return_exceptions=True)
        await asyncio.gather(*(stream.aclose() for stream in streams))


async def _send_events(pieces: Pieces, reply: AnyReply, send: Send) -> None:
    async def write(events: list[str], more: bool = True) -> None:
        async with asyncio.timeout(_SEND_SECONDS):  # A client that reads nothing keeps no slot.
            body = "".join(events).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    with contextlib.suppress(TimeoutError, OSError):
        failure = None
        try:
            await write(reply.first_events())
            async for index, piece in pieces:
                await write(reply.events(index, piece))
        except (TimeoutError, OSError):
            raise
        except Exception as error:  # The status has left, so the error goes into the stream.
            failure = _as_api_error(error).body
        await write(reply.last_events(failure), more=False)


async def _body(http: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the request is over the limit of {limit >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the request did not arrive within {_BODY_SECONDS} s") from None
    return bytes(body)


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case AccessError(status=status):
            return ApiError(status, str(error), "invalid_api_key" if status == 401 else None)
        case HTTPException(status_code=405):
            return ApiError(405, "use POST")
        case HTTPException():
            return ApiError(404, "there is no such route or model")
        case ValidationError():
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:200]
            cause = "is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            return ApiError(400, f"{param}: {cause}".removeprefix(": "), param=param or None)
        case WrongVersionError():
            return ApiError(503, "the weights are not here yet, or their trainer was replaced")
        case TooLongError():
            return ApiError(400, str(error), "context_length_exceeded")
        case PacelineError():
            return ApiError(400, str(error))
    log.error("A request failed", exc_info=error)
    return ApiError(500, describe(error)[:500])
