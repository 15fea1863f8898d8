"""The engine's thread: it steps the engine, swaps weights between steps and stamps versions."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from functools import partial
from typing import Any, cast

from paceline.distributed.worker_group import WorkerGroup
from paceline.errors import PacelineError
from paceline.models.weights import Weights
from paceline.right_of_way import give_way
from paceline.torch_utils.devices import gpu_uuid
from paceline.types import Version
from refit.stage_group import StageGroup
from rollout_svc.engines.base import Engine, EngineConfig, Request, Sample, StepOutput
from rollout_svc.engines.lockstep import Leader
from rollout_svc.engines.registry import make_engine
from rollout_svc.engines.stats import EngineStats

_BURST_SECONDS, _GAP_SECONDS = 0.05, 0.003

Result = Future[list[Sample]]
OnStep = Callable[[], Any] | None
FindStop = Callable[[list[int], int], int] | None
"""Gets a sample's tokens and where the new ones start. Returns the length to end it at, or 0."""


class WrongVersionError(PacelineError):
    """The engine's weights are not of a version that the request accepts."""


class EngineRunner:
    """Owns an engine's thread and its completions. Any thread may call its methods."""

    def __init__(self, config: EngineConfig) -> None:
        self.started: Future[Engine] = Future()
        self.crashed: Future[None] = Future()
        """This future gets the error that ended the thread."""
        self.stats = EngineStats()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running: dict[Request, Result] = {}  # Oldest first.
        self._unanswered: set[Result] = set()
        self._on_step: dict[Request, Callable[[], Any]] = {}
        self._find_stop: dict[Request, Callable[[list[int], int], int]] = {}
        self.version: Version | None = None
        self._has_weights = False
        self._can_sleep = config.settings.time_shared
        self._is_asleep = False
        self._wants_swap = threading.Event()
        self._sleep_requests: list[Future[None]] = []
        self.workers = WorkerGroup()
        # When a rank is lost, the thread may be stuck in a collective with it.
        self.workers.failed.add_done_callback(lambda failed: self._crash(failed.exception()))
        # The engine is built on its thread too: CUDA streams and grad mode are per thread.
        threading.Thread(target=self._run, args=[config], name="engine", daemon=True).start()

    def submit(
        self,
        request: Request,
        oldest: Version | None,
        on_step: OnStep = None,
        find_stop: FindStop = None,
    ) -> Result:
        """Samples with version `oldest` or a later one. Cancelling the future cancels the request.

        `on_step` is called on the engine's thread whenever the request may have new tokens.
        """
        future: Result = Future()
        self._unanswered.add(future)
        self._commands.put(partial(self._add, request, oldest, on_step, find_stop, future))
        future.add_done_callback(self._unanswered.discard)
        future.add_done_callback(lambda _: self._commands.put(partial(self._drop, request)))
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
        """Returns the versions of tokens that `sample` has, whether or not they are stamped."""
        assert self.version
        # The order matters, as a swap stamps before it changes the version.
        current, stamped = self.version.number, sample.versions[start:end]
        return stamped + [current] * (end - start - len(stamped))

    def close(self) -> None:
        """Ends the thread. Whoever still waits gets an error."""
        self._crash(PacelineError("the model is closed"))
        self.workers.close()

    def progress(self, request: Request) -> int:
        """Returns a count that grows while `request`, or one queued before it, gets tokens."""
        tokens = 0
        for other in list(self._running):
            tokens += other.num_tokens
            if other is request:
                break
        return tokens

    def swap(
        self,
        weights: Weights | StageGroup,
        version: Version | None,
        fetch: Callable[[], None] = lambda: None,
    ) -> float:
        """Blocks until the engine serves `version`. Returns the seconds that decoding paused.

        The pause begins with `fetch`. If that raises, decoding goes on with the old version.
        """
        future: Future[float] = Future()
        self._wants_swap.set()
        self._commands.put(partial(self._swap, weights, version, fetch, future))
        return self._wait_for(future)

    def sleep(self) -> None:
        """Blocks until the engine is idle and has freed its GPU. Any work wakes it again."""
        if not self._can_sleep:  # Its CUDA graphs would go on reading the old addresses.
            raise PacelineError("an engine can sleep only with rollout.colocate=turns")
        future: Future[None] = Future()
        self._commands.put(partial(self._sleep_requests.append, future))
        self._wait_for(future)

    def _wait_for(self, future: Future[Any]) -> Any:
        wait([future, self.crashed], return_when=FIRST_COMPLETED)
        return (future if future.done() else self.crashed).result()

    def _run(self, config: EngineConfig) -> None:
        try:
            self._engine = make_engine(config, self.workers)
            _resolve(self.started, self._engine)
            shared_gpu = gpu_uuid(config.device) if config.shares_gpu else ""
            while not self.crashed.done():
                if self._running and self._has_weights and self._commands.empty():
                    if shared_gpu:
                        give_way(shared_gpu, self._wants_swap)
                    if not self._wants_swap.is_set():
                        self._step(self._awake())
                elif self._sleep_requests and not self._running:
                    self._fall_asleep()
                else:
                    self._process_commands()
        except BaseException as error:
            self._crash(error)

    def _step(self, engine: Engine) -> None:
        began = time.monotonic()
        output = engine.step()
        self.stats.add(output.num_steps, sum(map(len, output.tokens)), time.monotonic() - began)
        self._record([output])

    def _process_commands(self) -> None:
        """Runs a command. An idle engine awaits a whole burst of prompts, to prefill together."""
        was_idle = not self._running
        self._commands.get()()
        deadline = time.monotonic() + _BURST_SECONDS
        with contextlib.suppress(queue.Empty):
            while was_idle and self._running and time.monotonic() < deadline:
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
        self._sleep_requests.pop().set_result(None)

    def _add(
        self,
        request: Request,
        oldest: Version | None,
        on_step: OnStep,
        find_stop: FindStop,
        done: Result,
    ) -> None:
        try:
            self.check(oldest)
        except WrongVersionError as error:
            _resolve(done, error)
        else:
            self._running[request] = done
            self._awake().add(request)
            if on_step:
                self._on_step[request] = on_step
            if find_stop:
                self._find_stop[request] = find_stop

    def _drop(self, request: Request) -> None:
        self._on_step.pop(request, None)
        self._find_stop.pop(request, None)
        if self._running.pop(request, None):
            self._engine.cancel(request.samples)

    def _swap(
        self,
        weights: Weights | StageGroup,
        version: Version | None,
        fetch: Callable[[], None],
        future: Future[float],
    ) -> None:
        self._wants_swap.clear()
        self._record(self._awake().drain())
        began = time.monotonic()
        try:
            fetch()
        except Exception as error:
            future.set_exception(error)
            return
        for request, waiter in list(self._running.items()):
            if version and self.version and self.version.incarnation == version.incarnation:
                for sample in request.samples:
                    self._stamp(sample)
            else:
                _resolve(waiter, WrongVersionError("the trainer was replaced"))
                self._drop(request)
        self._has_weights = False  # Until an update succeeds, nothing is decoded.
        try:
            if isinstance(weights, StageGroup):
                cast(Leader, self._engine).load_staged(weights)
            else:
                self._engine.update_weights(weights)
        except Exception as error:
            future.set_exception(error)
        else:
            self.version, self._has_weights = version, bool(version)
            future.set_result(time.monotonic() - began)

    def _record(self, outputs: Iterable[StepOutput]) -> None:
        ended, starts = list[Sample](), dict[Sample, int]()
        for output in outputs:
            for sample in output.samples if self._find_stop else ():
                starts.setdefault(sample, len(sample.tokens))
            output.extend_samples()
            ended += output.finish_reasons
        # Stops wait for the end of a drain, which all ranks must make with the same samples.
        for sample, start in starts.items():
            find_stop = self._find_stop.get(sample.request)
            if find_stop and (length := find_stop(sample.tokens, start)):
                if not sample.finish_reason:
                    self._engine.cancel([sample])
                    ended.append(sample)
                sample.stop_at(length)
        for sample in ended:
            self._stamp(sample)
        for request in dict.fromkeys(sample.request for sample in ended):
            if request.is_finished:
                _resolve(self._running.pop(request), request.samples)
        for on_step in self._on_step.values():
            on_step()

    def _stamp(self, sample: Sample) -> None:
        assert self.version
        sample.versions += [self.version.number] * (len(sample.tokens) - len(sample.versions))


def _resolve(future: Future[Any], outcome: Any) -> None:
    """Sets a result or an exception, unless the future's waiter has cancelled it."""
    setter = future.set_exception if isinstance(outcome, BaseException) else future.set_result
    with contextlib.suppress(InvalidStateError):
        setter(outcome)
