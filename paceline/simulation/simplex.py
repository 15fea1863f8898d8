"""Nelder and Mead's search for a minimum, which needs no gradient and can follow a narrow valley.

SciPy has it too. But where SciPy is installed, Transformers loads it into every process.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

_MAX_MOVES = 100
_SETTLED_WIDTH, _SETTLED_ERROR = 1e-2, 1e-3


@dataclass(frozen=True, order=True)
class _Corner:
    error: float
    at: np.ndarray = field(compare=False)


def minimise(error: Callable[[np.ndarray], float], starts: Iterable[np.ndarray]) -> np.ndarray:
    """Takes one start more than there are dimensions. Points and errors should be of order 1."""

    def corner(at: np.ndarray) -> _Corner:
        return _Corner(error(at), at)

    corners = sorted(map(corner, starts))
    for _ in range(_MAX_MOVES):
        *kept, worst = corners
        best, centre = kept[0], np.mean([c.at for c in kept], axis=0)
        width = max(abs(c.at - best.at).max() for c in corners)
        if width < _SETTLED_WIDTH and worst.error - best.error < _SETTLED_ERROR:
            break
        new = corner(2 * centre - worst.at)  # The worst, mirrored in the others.
        if new < best:
            new = min(new, corner(2 * new.at - centre))
        elif new >= kept[-1]:
            better = min(worst, new)
            if (new := corner((centre + better.at) / 2)) >= better:
                *kept, new = best, *(corner((best.at + c.at) / 2) for c in corners[1:])
        corners = sorted([*kept, new])
    return corners[0].at
