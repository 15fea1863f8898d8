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
    *, is_joiner: bool, broadcast_is_open: bool, joiners: int, joiner_broadcasts_left: int
) -> Literal["broadcast", "joiner_broadcast", "stream"]:
    """Returns the route for one replica. `joiners` counts those that are being sent weights."""
    if not is_joiner:
        return "broadcast" if broadcast_is_open else "stream"
    is_crowded = joiners > MAX_STREAMING_JOINERS
    return "joiner_broadcast" if is_crowded and joiner_broadcasts_left else "stream"
