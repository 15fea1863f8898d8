"""Finds what a group costs beyond its decoding, by replaying the prompts that real replicas got.

The trainer sees when a group left and came back. That mixes decoding, queueing and scoring, and
the simulated replica, given the same arrivals and the decode rates, takes them apart again.
"""

import dataclasses
import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paceline.simulation.clock import Clock
from paceline.simulation.inputs import ReplicaRates, Spans, Work
from paceline.simulation.replica import Job, SimulatedReplica

MAX_COMPLETIONS = 4096  # In one replay of the search.
_ROUNDS, _TRIES = 4, 7


@dataclass(frozen=True, eq=False)
class Visit:
    """Describes a group's stay on a replica."""

    replica: str
    began: float
    ended: float
    work: Work
    counts: bool = True  # Otherwise it is only load on the others.

    @property
    def seconds(self) -> float:
        return self.ended - self.began


def replay(
    visits: Sequence[Visit], rates: ReplicaRates, learning: Spans = ()
) -> dict[Visit, float]:
    """Returns the seconds that each visit would have taken at these rates."""
    clock, seconds = Clock(), dict[Visit, float]()
    replicas = defaultdict[str, SimulatedReplica](lambda: SimulatedReplica(clock, rates))

    def note(visit: Visit, _: Job) -> None:
        seconds[visit] = clock.now - visit.began

    for visit in visits:
        job = Job(visit.work, functools.partial(note, visit))
        clock.at(visit.began, functools.partial(replicas[visit.replica].add, job))
    for replica, (began, ended) in itertools.product(replicas.values(), learning):
        clock.at(began, functools.partial(replica.crowd, ended - began))
    clock.run()
    return seconds


def with_score(visits: Sequence[Visit], rates: ReplicaRates, learning: Spans = ()) -> ReplicaRates:
    """Fits `score` by the least absolute error of a replay, which stragglers hardly move."""
    visits, judged = _sample(visits)
    first, last = min(visit.began for visit in visits), max(visit.ended for visit in visits)
    learning = [(began, ended) for began, ended in learning if ended > first and began < last]

    def error(score: float) -> float:
        seconds = replay(visits, dataclasses.replace(rates, score=score), learning)
        return statistics.fmean(abs(seconds[visit] - visit.seconds) for visit in judged)

    # Scoring takes no longer than a typical visit, nor than its share of the scorers' time.
    typical = statistics.median(visit.seconds for visit in judged)
    low, high = 0.0, min(typical, busy_seconds(visits) * rates.scorers / len(visits))
    for _ in range(_ROUNDS):
        tries, gap = np.linspace(low, high, _TRIES, retstep=True)
        best = min(tries.tolist(), key=error)
        low, high = max(best - gap, 0), best + gap
    return dataclasses.replace(rates, score=best)


def with_delays(
    visits: Sequence[Visit], rates: ReplicaRates, learning: Spans = ()
) -> tuple[Work, ...]:
    """Returns the counted visits' work. One that took twice the replay's time gets a delay."""
    explained = replay(visits, rates, learning)
    return tuple(
        dataclasses.replace(visit.work, delay=visit.seconds - explained[visit])
        if visit.seconds > 2 * explained[visit]
        else visit.work
        for visit in visits
        if visit.counts
    )


def busy_seconds(visits: Sequence[Visit]) -> float:
    """Returns the seconds in which a replica held a group, summed over the replicas."""
    total, until = 0.0, defaultdict[str, float](float)
    for visit in sorted(visits, key=lambda visit: visit.began):
        total += max(visit.ended - max(visit.began, until[visit.replica]), 0)
        until[visit.replica] = max(until[visit.replica], visit.ended)
    return total


def _sample(visits: Sequence[Visit]) -> tuple[list[Visit], list[Visit]]:
    """Returns the visits to replay, and those of them whose whole load is in the replay."""
    since = min(visit.began for visit in visits if visit.counts)
    names = {visit.replica for visit in visits if visit.counts}
    ordered = [visit for visit in visits if visit.replica in names and visit.ended >= since]
    ordered.sort(key=lambda visit: (visit.replica, visit.began))
    indices = [index for index, visit in enumerate(ordered) if visit.counts]
    indices = indices[: max(MAX_COMPLETIONS // len(ordered[indices[0]].work.lengths), 1)]
    counted, last = [ordered[index] for index in indices], ordered[indices[-1]]
    whole = [v for v in counted if v.replica != last.replica or v.ended <= last.began]
    return ordered[: indices[-1] + 1], whole if len(whole) > len(counted) / 4 else counted
