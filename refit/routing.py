"""Chooses a replica's transport, and the route of each transfer on a collective transport."""

from collections.abc import Sequence
from typing import Literal

from paceline.errors import PacelineError

MAX_STREAMING_JOINERS = 4
"""Each stream sends the whole model from this process, so further joiners share broadcasts."""


def choose_transport(wanted: str, usable: Sequence[str]) -> str:
    """Returns `wanted`, or for "auto" the first of the transports that reach the replica."""
    if wanted != "auto" and wanted not in usable:
        raise PacelineError(f"the {wanted} transport cannot reach it; {' or '.join(usable)} can")
    return usable[0] if wanted == "auto" else wanted


def choose_route(
    *,
    is_joiner: bool,
    broadcast_is_open: bool,
    is_split: bool,
    catching_up: int,
    side_broadcasts_left: int,
) -> Literal["broadcast", "side_broadcast", "stream"]:
    """Returns the route for one replica. `catching_up` counts those outside the fleet's broadcast.

    A stream passes through rank 0, so it is the last resort if either side `is_split` over ranks.
    """
    if not is_joiner and broadcast_is_open:
        return "broadcast"
    is_crowded = is_joiner and catching_up > MAX_STREAMING_JOINERS
    return "side_broadcast" if (is_split or is_crowded) and side_broadcasts_left else "stream"
