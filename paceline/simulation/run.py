"""Simulates the training loop. The real scheduler decides what starts and what is trained."""

import itertools
import statistics
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from paceline.config.schema import GrpoConfig
from paceline.lag_scheduler import LagScheduler, Ticket
from paceline.simulation.clock import Clock
from paceline.simulation.fleet import SimulatedFleet
from paceline.simulation.inputs import SimulationInputs
from paceline.simulation.replica import Job


@dataclass(frozen=True)
class Outcome:
    """Describes an average step. All fields but `lag` are in seconds."""

    step: float
    waiting: float  # The trainer waits for groups.
    refit: float  # From the snapshot until the fleet serves it.
    lag: float  # The mean over the step's tokens.


def simulate(inputs: SimulationInputs, grpo: GrpoConfig, replicas: int, steps: int) -> Outcome:
    """Measures `steps` steps, between those that fill the pipeline and those that drain it."""
    warm_up = 1 + grpo.batches_ahead
    run = _Run(inputs, grpo, replicas, warm_up + steps + grpo.batches_ahead)
    columns = *zip(*run.steps, strict=True), run.fleet.refit_seconds
    step, waiting, lag, refit = (statistics.fmean(c[warm_up : warm_up + steps]) for c in columns)
    return Outcome(step, waiting, refit, lag)


class _Run:
    """Simulates a whole run as it is built, and keeps each step's figures."""

    def __init__(
        self, inputs: SimulationInputs, grpo: GrpoConfig, replicas: int, steps: int
    ) -> None:
        self._clock, self._rates = Clock(), inputs.trainer
        self._work = itertools.cycle(inputs.groups)
        self._scheduler = LagScheduler(
            grpo.prompts_per_step, grpo.max_lag, grpo.batches_ahead, steps
        )
        self.fleet = SimulatedFleet(self._clock, inputs, replicas, self._on_group)
        self.steps: list[tuple[float, float, float]] = []
        """Each step's seconds, seconds of waiting, and mean lag."""
        self._completed: deque[tuple[Ticket, Job]] = deque()
        self._finished: dict[Ticket, Job] = {}
        self._waiting_since: float | None = None
        self._loop = self._train(steps)
        self._resume()
        self._clock.run()

    def _train(self, steps: int) -> Iterator[float | None]:
        """Yields the seconds for which the trainer works, or None to wait for a group."""
        self._admit()
        for version in range(steps):
            began, self._waited, self._refills = self._clock.now, 0.0, self._rates.refills
            batch = yield from self._forward_backward()
            yield self._learn(self._rates.update)
            self.fleet.publish()
            self._scheduler.advance()
            self._admit()
            yield self._rates.save
            tokens = sum(sum(job.work.lengths) for job in batch)
            lag = version - sum(job.summed_versions for job in batch) / tokens
            self.steps.append((self._clock.now - began, self._waited, lag))

    def _forward_backward(self) -> Generator[float | None, None, list[Job]]:
        """The learner takes a micro-batch when it is full, and the rest with the last group."""
        batch, packed = list[Job](), 0
        size, each = self._rates.micro_batch_tokens, self._rates.learn_each
        while not self._scheduler.batch_is_full:
            while self._completed:
                self._collect(*self._completed.popleft())
            if ticket := self._scheduler.take():
                batch.append(self._finished.pop(ticket))
                full, packed = divmod(packed + batch[-1].work.tokens, size)
                yield self._learn(full * size * each)
            else:
                yield None
        yield self._learn(packed * each)
        return batch

    def _learn(self, seconds: float) -> float:
        self.fleet.crowd(seconds)
        return seconds

    def _admit(self) -> None:
        while self._scheduler.has_room:
            self.fleet.send(self._scheduler.admit(), next(self._work))

    def _collect(self, ticket: Ticket, job: Job) -> None:
        if job.work.is_flat and self._refills:
            self._refills -= 1
            self._scheduler.refund(ticket)
            self._admit()
        else:
            self._finished[ticket] = job
            self._scheduler.finish(ticket, job.first_version)

    def _on_group(self, ticket: Ticket, job: Job) -> None:
        self._completed.append((ticket, job))
        if self._waiting_since is not None:
            self._waited += self._clock.now - self._waiting_since
            self._resume()

    def _resume(self) -> None:
        seconds = next(self._loop, None)
        self._waiting_since = self._clock.now if seconds is None else None
        if seconds is not None:
            self._clock.after(seconds, self._resume)
