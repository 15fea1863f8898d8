"""The engine's thread: it steps the engine, swaps weights between steps and stamps versions."""

import concurrent.futures
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from paceline.distributed.worker_group import WorkerGroup
from paceline.errors import PacelineError
from paceline.models.weights import Weights
from paceline.types import Version
from rollout_svc.engines.base import Engine, EngineConfig, Request, Sample
from rollout_svc.engines.registry import make_engine
from rollout_svc.engines.stats import EngineStats

Future = concurrent.futures.Future

_BURST_SECONDS, _GAP_SECONDS = 0.05, 0.003


class WrongVersionError(PacelineError):
    """The weights here are not ones that the request accepts."""


class EngineRunner:
    """Its methods may be called from any thread."""

    def __init__(self, setup: EngineConfig) -> None:
        self.started: Future[Engine] = Future()
        self.crashed: Future[None] = Future()
        """Gets the error that ended the thread."""
        self.stats = EngineStats()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._live: dict[Request, Future[list[Sample]]] = {}  # Oldest first.
        self._unanswered: set[Future[list[Sample]]] = set()
        self._watchers: dict[Request, Callable[[], Any]] = {}
        self.version: Version | None = None
        self._is_whole = False
        self._can_sleep, self._is_asleep = setup.settings.time_shared, False
        self._sleepers: list[Future[None]] = []
        self._workers = WorkerGroup()
        # When a rank is lost, the thread may be stuck in a collective with it.
        self._workers.failed.add_done_callback(lambda failed: self._crash(failed.exception()))
        # The engine is built on its thread too: CUDA streams and grad mode are per thread.
        threading.Thread(target=self._run, args=[setup], name="engine", daemon=True).start()

    def submit(
        self, request: Request, oldest: Version | None, on_step: Callable[[], Any] | None = None
    ) -> Future[list[Sample]]:
        """Samples with version `oldest` or a later one. Cancelling the future cancels that.

        `on_step` is called on the engine's thread whenever the request may have new tokens.
        """
        future: Future[list[Sample]] = Future()
        self._unanswered.add(future)
        self._commands.put(functools.partial(self._add, request, oldest, future, on_step))
        future.add_done_callback(self._unanswered.discard)
        future.add_done_callback(
            lambda _: self._commands.put(functools.partial(self._drop, request))
        )
        if self.crashed.done():
            _resolve(future, self.crashed.exception())
        return future

    def check(self, oldest: Version | None) -> None:
        """Raises unless the weights here are `oldest` or later. None takes any."""
        held = self.version
        if not held or (
            oldest and (held.incarnation != oldest.incarnation or held.number < oldest.number)
        ):
            raise WrongVersionError(f"asked for {oldest}, but holding {held}")

    def versions(self, sample: Sample, start: int, end: int) -> list[int]:
        """Of tokens that `sample` already has, whether or not they are stamped yet."""
        assert self.version
        # In this order: a swap stamps before it changes the version.
        current, stamped = self.version.number, sample.versions[start:end]
        return stamped + [current] * (end - start - len(stamped))

    def close(self) -> None:
        """Ends the thread. Whoever still waits gets an error."""
        self._crash(PacelineError("the model is closed"))
        self._workers.close()

    def progress(self, request: Request) -> int:
        """Changes while `request` moves, or older ones that it may be queued behind."""
        tokens = 0
        for other in list(self._live):
            tokens += other.sampled
            if other is request:
                break
        return tokens

    def swap(self, weights: Weights, version: Version) -> float:
        """Blocks until the engine serves `version`. Returns how long it stood still."""
        future: Future[float] = Future()
        self._commands.put(functools.partial(self._swap, weights, version, future))
        return self._outcome(future)

    def sleep(self) -> None:
        """Blocks until the engine is idle and has freed its GPU. Any work wakes it again."""
        if not self._can_sleep:  # Its CUDA graphs would go on reading the old addresses.
            raise PacelineError("an engine can sleep only with rollout.colocate=turns")
        future: Future[None] = Future()
        self._commands.put(functools.partial(self._sleepers.append, future))
        self._outcome(future)

    def _outcome(self, future: Future[Any]) -> Any:
        concurrent.futures.wait([future, self.crashed], None, concurrent.futures.FIRST_COMPLETED)
        return (future if future.done() else self.crashed).result()

    def _run(self, setup: EngineConfig) -> None:
        try:
            self._engine = make_engine(setup, self._workers)
            _resolve(self.started, self._engine)
            while not self.crashed.done():
                if self._live and self._is_whole and self._commands.empty():
                    self._step(self._awake())
                elif self._sleepers and not self._live:
                    self._fall_asleep()
                else:
                    self._process_commands()
        except BaseException as error:
            self._crash(error)

    def _step(self, engine: Engine) -> None:
        began, before = time.monotonic(), sum(request.sampled for request in self._live)
        finished = engine.step()
        tokens = sum(request.sampled for request in self._live) - before
        self.stats.add_step(tokens, time.monotonic() - began)
        self._finish(finished)
        for on_step in self._watchers.values():
            on_step()

    def _process_commands(self) -> None:
        """Prompts come in bursts. An idle engine lets one end, and then prefills them together."""
        was_idle = not self._live
        self._commands.get()()
        deadline = time.monotonic() + _BURST_SECONDS
        with contextlib.suppress(queue.Empty):
            while was_idle and self._live and time.monotonic() < deadline:
                self._commands.get(timeout=_GAP_SECONDS)()

    def _crash(self, error: BaseException | None) -> None:
        _resolve(self.crashed, error)
        waiting: list[Future[Any]] = [self.started, *self._unanswered.copy()]
        for future in waiting:
            _resolve(future, self.crashed.exception())
        self._commands.put(lambda: None)

    def _awake(self) -> Engine:
        if self._is_asleep:
            self._engine.wake()
            self._is_asleep = False
        return self._engine

    def _fall_asleep(self) -> None:
        if not self._is_asleep:
            self._engine.sleep()
            self._is_asleep = True
        self._sleepers.pop().set_result(None)

    def _add(
        self,
        request: Request,
        oldest: Version | None,
        future: Future[list[Sample]],
        on_step: Callable[[], Any] | None,
    ) -> None:
        try:
            self.check(oldest)
        except WrongVersionError as error:
            _resolve(future, error)
        else:
            self._live[request] = future
            self._awake().add(request)
            if on_step:
                self._watchers[request] = on_step

    def _drop(self, request: Request) -> None:
        self._watchers.pop(request, None)
        if self._live.pop(request, None):
            self._engine.cancel(request)

    def _swap(self, weights: Weights, version: Version, future: Future[float]) -> None:
        self._finish(self._awake().drain())
        began = time.monotonic()
        for request, waiter in list(self._live.items()):
            if self.version and self.version.incarnation == version.incarnation:
                for sample in request.samples:
                    self._stamp(sample)
            else:
                _resolve(waiter, WrongVersionError("the trainer was replaced"))
                self._drop(request)
        self._is_whole = False  # Until a load succeeds, requests wait and nothing is decoded.
        try:
            self._engine.load(weights)
        except Exception as error:
            future.set_exception(error)
        else:
            self.version, self._is_whole = version, True
            future.set_result(time.monotonic() - began)

    def _finish(self, samples: list[Sample]) -> None:
        for sample in samples:
            self._stamp(sample)
        for request in dict.fromkeys(sample.request for sample in samples):
            if all(sample.finish_reason for sample in request.samples):
                _resolve(self._live.pop(request), request.samples)

    def _stamp(self, sample: Sample) -> None:
        assert self.version
        sample.versions += [self.version.number] * (len(sample.tokens) - len(sample.versions))


def _resolve(future: Future[Any], outcome: Any) -> None:
    """Its waiter may cancel a future at any moment."""
    setter = future.set_exception if isinstance(outcome, BaseException) else future.set_result
    try:
        setter(outcome)
    except concurrent.futures.InvalidStateError:
        return
