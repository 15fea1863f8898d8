"""Runs `paceline serve`, with a model of its own or with a live run's latest version."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from paceline.errors import Stopped
from paceline.net import http
from paceline.net.rpc import unless_stopped
from paceline.torch_utils.devices import default_device
from rollout_svc.inference import AsyncModel
from rollout_svc.openai.app import App
from rollout_svc.openai.backend import Backend
from rollout_svc.openai.parsing.detect import describe_tool_calls
from rollout_svc.openai.requests import ApiError
from rollout_svc.openai.sources import Allowed
from rollout_svc.replica import Options, Replica

log = logging.getLogger(__name__)

_GRACE_SECONDS = 30

Source = AsyncIterator[Backend]
"""A source yields one backend once it has loaded, and later raises that backend's failure."""


async def own_model(path: str, name: str, **options: Any) -> Source:
    generator = (await asyncio.to_thread(AsyncModel, path, **options)).generator
    yield Backend(generator, name)
    await asyncio.wrap_future(generator.runner.crashed)


async def live_run(trainer: str, name: str | None, **flags: Any) -> Source:
    own_name = f"server-{socket.gethostname()}-{os.getpid()}"
    options = Options(trainer, own_name, observes=True, **flags)
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        replica = Replica(options, default_device(), Path(folder))
        running = asyncio.create_task(replica.run())
        either: list[asyncio.Future[Any]] = [running, replica.built]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        generator, model = replica.built.result()
        yield Backend(generator, name or model)
        await running
        log.info("The run is over. Its last version is served from now on")
        await asyncio.wrap_future(generator.runner.crashed)


async def serve(
    source: Source, host: str, port: int, api_key: str | None, max_queue: int, allowed: Allowed
) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests under way have ended."""
    listener, url = http.listen(host, port)
    backends: list[Backend] = []

    def backend(prefix: str) -> Backend:
        if prefix:
            raise ApiError(404, "there is no such route: they begin with /v1")
        if not backends or not backends[0].generator.runner.version:
            raise ApiError(503, "the model is loading")
        return backends[0]

    async def live() -> None:
        async for loaded in source:
            backends.append(loaded)
            log.info("%s", describe_tool_calls(loaded.tokenizer))
            log.info("Serving %s at %s/v1", loaded.name, url)

    stop = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    app = App(backend, api_key, max_queue, allowed)
    with contextlib.suppress(Stopped):
        async with http.serving(app, listener, _GRACE_SECONDS):
            await unless_stopped(stop, live())
