"""Finds what a decode step costs, from the steps that real replicas timed."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paceline.simulation.inputs import ReplicaRates, Spans

_ROUNDS = 8


class DecodeInterval(NamedTuple):
    """Describes an engine's work between two of its replica's answers."""

    ended: float
    steps: int
    tokens: int
    seconds: float


def with_decode_rates(
    limits: ReplicaRates, intervals: Sequence[DecodeInterval], learning: Spans = ()
) -> ReplicaRates:
    """Fits the decode rates. Time that several would explain goes to the tokens first, and to
    crowding last, as the advice assumes a fleet without crowding."""
    if not (timed := [interval for interval in intervals if interval.steps and interval.seconds]):
        return limits
    ended, steps, tokens, seconds = np.array(timed).T
    of_time = (_worked(learning, ended) - _worked(learning, ended - seconds)) / seconds
    # Crowded steps are slower, so they are a smaller share of an interval's steps than of its time.
    # How much smaller depends on the rate that is sought, so the two are refined in turn.
    of_steps = of_time
    for _ in range(_ROUNDS):
        terms = {"decode_each": tokens, "decode": steps, "crowding": steps * of_steps}
        # An interval's noise is the sum of its steps'.
        rates = dataclasses.replace(limits, **_least_squares(terms, seconds, steps**-0.5))
        of_steps = of_time / (1 + (1 - of_steps) * rates.crowding * steps / seconds)
    return rates


def _least_squares(
    terms: dict[str, np.ndarray], seconds: np.ndarray, weights: np.ndarray
) -> dict[str, Any]:
    """Returns a rate, of 0 or more, for each term that earns one. Earlier terms win a tie."""
    target, count, fits = seconds * weights, len(seconds), []
    by_size = [itertools.combinations(terms, n + 1) for n in range(len(terms))]
    for names in itertools.chain(*by_size):
        columns = np.column_stack([terms[name] * weights for name in names])
        rates = np.linalg.lstsq(columns, target, rcond=None)[0]
        if rates.min() >= 0:
            missed = max(np.square(columns @ rates - target).sum(), 1e-12 * target @ target)
            # The Bayesian information criterion: a rate must gain more than chance would.
            cost = missed * count ** (len(names) / count)
            fits.append((cost, dict(zip(names, rates.tolist(), strict=True))))
    least = min(cost for cost, _ in fits)
    return next(rates for cost, rates in fits if cost <= least * (1 + 1e-6))


def _worked(learning: Spans, until: np.ndarray) -> np.ndarray:
    """Returns how many seconds the learner had worked by each moment."""
    edges = np.ravel(learning or [(0, 0)])
    totals = np.cumsum(np.diff(edges, prepend=0) * (np.arange(len(edges)) % 2))
    return np.interp(until, edges, totals)
