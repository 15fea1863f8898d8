"""Finds what a decode step costs, from the steps that real replicas timed."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from paceline.simulation.inputs import ReplicaRates, Spans


@dataclass(frozen=True)
class Spell:
    """An engine's work between two of its replica's answers."""

    ended: float
    steps: int
    tokens: int
    seconds: float


def with_decode_rates(
    limits: ReplicaRates, spells: Sequence[Spell], learning: Spans = ()
) -> ReplicaRates:
    """By least squares, with no rate below 0. Time that several would explain goes to the tokens
    first and to crowding last, as advice takes that away."""
    if not (rows := [dataclasses.astuple(s) for s in spells if s.steps and s.seconds]):
        return limits
    ended, steps, tokens, seconds = np.array(rows).T
    crowded = (_worked(learning, ended) - _worked(learning, ended - seconds)) / seconds
    terms = {"decode_each": tokens, "decode": steps, "crowding": steps * crowded}
    weights = steps**-0.5  # A spell's noise is the sum of its steps'.
    target, fits = seconds * weights, []
    for names in itertools.chain(*(itertools.combinations(terms, n) for n in (1, 2, 3))):
        columns = np.column_stack([terms[name] * weights for name in names])
        rates = np.linalg.lstsq(columns, target, rcond=None)[0]
        if rates.min() >= 0:
            missed = max(np.square(columns @ rates - target).sum(), 1e-12 * target @ target)
            # The Bayesian information criterion: a rate must gain more than chance would.
            cost = missed * len(rows) ** (len(names) / len(rows))
            fits.append((cost, dict(zip(names, rates.tolist(), strict=True))))
    least = min(cost for cost, _ in fits)
    found = next(rates for cost, rates in fits if cost <= least * (1 + 1e-6))
    return dataclasses.replace(limits, **found)


def _worked(learning: Spans, until: np.ndarray) -> np.ndarray:
    """The learner's seconds up to each moment."""
    edges = np.ravel(learning or [(0, 0)])
    totals = np.cumsum(np.diff(edges, prepend=0) * (np.arange(len(edges)) % 2))
    return np.interp(until, edges, totals)
