"""Where ranks meet, and how long they wait there."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta

import psutil
import pytest

from paceline.distributed import rendezvous
from paceline.errors import PacelineError

open_at = rendezvous.open_at.__wrapped__


def test_a_rank_waits_past_the_stores_deadline_while_rank_0_is_there():
    store = open_at("127.0.0.1", 0)
    dialled = rendezvous.dial("127.0.0.1", store.port)
    dialled.set_timeout(timedelta(milliseconds=1))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rendezvous.wait_for_invitation, dialled)
        assert not wait([waiting], 0.2).done
        dialled.set_timeout(timedelta(seconds=60))
        rendezvous.invite(store, 7, 4, 2)
        assert waiting.result(60) == [7, 4, 2]


def test_the_wait_ends_when_rank_0_does():
    store = open_at("127.0.0.1", 0)
    dialled = rendezvous.dial("127.0.0.1", store.port)
    del store
    with pytest.raises(PacelineError, match="rank 0 has left"):
        rendezvous.wait_for_invitation(dialled)


def test_a_name_that_stands_for_loopback_is_served_on_one_reachable_address(monkeypatch):
    monkeypatch.setattr(rendezvous, "local_host_towards", lambda _: "127.0.0.1")
    monkeypatch.setattr(rendezvous, "reachable_host", lambda _: "127.0.0.2")
    store = open_at("first-node", 0)
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == store.port] == ["127.0.0.2"]
    rendezvous.invite(store, 7, 4, 2)
    assert rendezvous.wait_for_invitation(rendezvous.dial("first-node", store.port)) == [7, 4, 2]
