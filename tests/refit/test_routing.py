import pytest

from paceline.errors import PacelineError
from refit.routing import MAX_STREAMING_JOINERS, choose_route, choose_transport

CROWD = MAX_STREAMING_JOINERS + 1


@pytest.mark.parametrize(("wanted", "chosen"), [("auto", "ipc"), ("grpc", "grpc")])
def test_auto_takes_the_first_usable_transport(wanted, chosen):
    assert choose_transport(wanted, ["ipc", "nccl", "grpc"]) == chosen


def test_an_unusable_transport_is_refused_with_the_usable_ones():
    with pytest.raises(PacelineError, match="nccl transport cannot reach it; gloo or grpc can"):
        choose_transport("nccl", ["gloo", "grpc"])


@pytest.mark.parametrize(
    ("is_joiner", "is_open", "is_split", "catching_up", "left", "route"),
    [
        (False, True, True, CROWD, 2, "broadcast"),
        (False, False, False, CROWD, 2, "stream"),
        (True, True, False, CROWD - 1, 2, "stream"),
        (True, True, False, CROWD, 2, "side_broadcast"),
        (True, False, False, CROWD, 1, "side_broadcast"),
        (True, True, False, CROWD, 0, "stream"),
        (True, True, True, 1, 2, "side_broadcast"),
        (False, False, True, 1, 1, "side_broadcast"),
        (False, False, True, 1, 0, "stream"),
    ],
)
def test_the_route(is_joiner, is_open, is_split, catching_up, left, route):
    assert route == choose_route(
        is_joiner=is_joiner,
        broadcast_is_open=is_open,
        is_split=is_split,
        catching_up=catching_up,
        side_broadcasts_left=left,
    )
