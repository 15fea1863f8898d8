"""Finds a replica's rates, by replaying the prompts that real replicas got.

The trainer sees only when a group left and came back. That mixes decoding, queueing and scoring,
and the simulated replica, given the same arrivals, takes them apart again.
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
from paceline.simulation.inputs import ReplicaRates, Work
from paceline.simulation.replica import Job, Replica
from paceline.simulation.simplex import minimise

MAX_COMPLETIONS = 4096
"""In one replay of the search."""
_TIE_BREAK = {"decode": 1e-3, "decode_each": 0, "score": 1e-3, "crowding": 1e-2}
"""What each rate must gain to be used. Crowding needs the most, as advice takes it away."""

Spans = Sequence[tuple[float, float]]
"""From when to when the learner worked, if the replicas may have shared its device."""


@dataclass(frozen=True, eq=False)
class Visit:
    """A group's stay on a replica."""

    replica: str
    began: float
    ended: float
    work: Work
    counts: bool = True
    """Otherwise it is only load on the others."""

    @property
    def seconds(self) -> float:
        return self.ended - self.began


def replay(
    visits: Sequence[Visit], rates: ReplicaRates, learning: Spans = ()
) -> dict[Visit, float]:
    """The seconds that each would have taken."""
    clock, seconds = Clock(), dict[Visit, float]()
    replicas = defaultdict[str, Replica](lambda: Replica(clock, rates))

    def note(visit: Visit, _: Job) -> None:
        seconds[visit] = clock.now - visit.began

    for visit in visits:
        job = Job(visit.work, functools.partial(note, visit))
        clock.at(visit.began, functools.partial(replicas[visit.replica].add, job))
    for replica, (began, ended) in itertools.product(replicas.values(), learning):
        clock.at(began, functools.partial(replica.crowd, ended - began))
    clock.run()
    return seconds


def fit(visits: Sequence[Visit], limits: ReplicaRates, learning: Spans = ()) -> ReplicaRates:
    """`limits` with the rates whose replay has the least absolute error, which stragglers hardly
    move. Time that any of them would explain is put down to the number of tokens."""
    visits, judged = _sample(visits)
    busy, typical = busy_seconds(visits), statistics.median(visit.seconds for visit in judged)
    # About how large each rate would be if it alone explained the time.
    units = {
        "decode": typical / statistics.fmean(max(visit.work.lengths) for visit in judged),
        "decode_each": busy / sum(sum(visit.work.lengths) for visit in visits),
        "score": min(typical, busy * limits.scorers / len(visits)),
    }
    first, last = min(visit.began for visit in visits), max(visit.ended for visit in visits)
    if learning := [(began, ended) for began, ended in learning if ended > first and began < last]:
        units["crowding"] = units["decode"]

    def rates(shares: np.ndarray) -> ReplicaRates:
        pairs = zip(units, abs(shares).tolist(), strict=True)
        return dataclasses.replace(limits, **{name: units[name] * share for name, share in pairs})

    def error(shares: np.ndarray) -> float:
        seconds = replay(visits, rates(shares), learning)
        missed = statistics.fmean(abs(seconds[visit] - visit.seconds) for visit in judged)
        return missed / typical + float(abs(shares) @ [_TIE_BREAK[name] for name in units])

    # A search can settle early, so a second one starts from around its result.
    axes = np.eye(len(units))
    rough = abs(minimise(error, [*axes, np.full(len(units), 0.5)]))
    return rates(minimise(error, [rough, *(rough + 0.3 * axes)]))


def with_delays(
    visits: Sequence[Visit], rates: ReplicaRates, learning: Spans = ()
) -> tuple[Work, ...]:
    """The work of those that count. One that took twice what the rates explain keeps the excess."""
    explained = replay(visits, rates, learning)
    return tuple(
        dataclasses.replace(visit.work, delay=visit.seconds - explained[visit])
        if visit.seconds > 2 * explained[visit]
        else visit.work
        for visit in visits
        if visit.counts
    )


def busy_seconds(visits: Sequence[Visit]) -> float:
    """In which a replica held a group, summed over the replicas."""
    total, until = 0.0, defaultdict[str, float](float)
    for visit in sorted(visits, key=lambda visit: visit.began):
        total += max(visit.ended - max(visit.began, until[visit.replica]), 0)
        until[visit.replica] = max(until[visit.replica], visit.ended)
    return total


def _sample(visits: Sequence[Visit]) -> tuple[list[Visit], list[Visit]]:
    """What to replay, replica by replica, and those of it whose whole load is in the replay."""
    since = min(visit.began for visit in visits if visit.counts)
    names = {visit.replica for visit in visits if visit.counts}
    ordered = [visit for visit in visits if visit.replica in names and visit.ended >= since]
    ordered.sort(key=lambda visit: (visit.replica, visit.began))
    places = [place for place, visit in enumerate(ordered) if visit.counts]
    places = places[: max(MAX_COMPLETIONS // len(ordered[places[0]].work.lengths), 1)]
    counted, last = [ordered[place] for place in places], ordered[places[-1]]
    whole = [v for v in counted if v.replica != last.replica or v.ended <= last.began]
    return ordered[: places[-1] + 1], whole if len(whole) > len(counted) / 4 else counted
