import heapq
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.lag_scheduler import LagScheduler
from trainer_svc.rollouts.ledger import Ledger


def simulate(*, batch, max_lag, lead, steps, rows, delay, fails=lambda: False, refit=lambda: 0):
    """Runs scheduler and ledger against a made-up clock. Yields (epoch, row, outcome, lag)."""
    scheduler = LagScheduler(batch=batch, max_lag=max_lag, lead=lead, steps=steps)
    ledger, flying, prompts, now = Ledger(rows, seed=0, shuffle=True), [], {}, 0.0
    served_from = [0.0]
    while scheduler.version < steps:
        while scheduler.has_room:
            ticket = scheduler.admit()
            prompts[ticket] = ledger.draw()
            # The oldest version that the ticket accepts: the worst case.
            began = max(now, served_from[ticket.min_version])
            heapq.heappush(flying, (began + delay(prompts[ticket][1]), ticket))
        assert len(prompts) <= (1 + lead) * batch
        if scheduler.batch_is_full:
            scheduler.advance()
            now += 1
            served_from.append(now + refit())
        elif ticket := scheduler.take():
            ledger.settle(*prompts[ticket], "trained")
            yield *prompts.pop(ticket), "trained", scheduler.version - ticket.min_version
        else:
            assert flying, "deadlock"
            arrival, ticket = heapq.heappop(flying)
            now = max(now, arrival)
            if fails():
                scheduler.refund(ticket)
                ledger.settle(*prompts[ticket], "failed")
                yield *prompts.pop(ticket), "failed", 0
            else:
                scheduler.finish(ticket, ticket.min_version)
    assert not prompts, "a rollout was dropped"


@settings(max_examples=1000)
@given(
    batch=st.integers(1, 6),
    lags=st.lists(st.integers(0, 5), min_size=2, max_size=2).map(sorted),
    steps=st.integers(1, 25),
    rows=st.integers(1, 40),
    failure_rate=st.sampled_from([0, 0.3]),
    tail=st.floats(0.3, 3),
    random=st.randoms(use_true_random=True),
)
def test_lag_is_bounded_each_prompt_has_one_outcome_an_epoch_and_nothing_deadlocks(
    batch, lags, steps, rows, failure_rate, tail, random
):
    lead, max_lag = lags
    history = list(
        simulate(
            batch=batch,
            max_lag=max_lag,
            lead=lead,
            steps=steps,
            rows=rows,
            delay=lambda _: random.paretovariate(tail) - 1,
            fails=lambda: random.random() < failure_rate,
            refit=lambda: random.expovariate(1),
        )
    )
    assert all(0 <= lag <= max_lag for *_, lag in history)
    assert sum(outcome == "trained" for _, _, outcome, _ in history) == steps * batch
    assert len({(epoch, row) for epoch, row, *_ in history}) == len(history)
    whole, rest = divmod(len(history), rows)
    expected = Counter(dict.fromkeys(range(whole), rows)) + Counter({whole: rest})
    assert Counter(epoch for epoch, *_ in history) == expected


def test_slow_prompts_are_waited_for_not_dropped():
    run = simulate(
        batch=4, max_lag=1, lead=1, steps=5, rows=20, delay=lambda r: 10 if r % 5 == 0 else 1
    )
    history = list(run)
    assert sorted(row for _, row, *_ in history) == list(range(20))
    assert max(lag for *_, lag in history) == 1


def admit_all(scheduler):
    return [scheduler.admit() for _ in iter(lambda: scheduler.has_room, False)]


def test_at_version_5_and_lag_2_only_versions_3_to_5_are_trained():
    scheduler = LagScheduler(batch=1, max_lag=2, lead=2, steps=99, version=3)
    tickets = admit_all(scheduler)
    for version in 3, 4:
        scheduler.finish(tickets[0], version)
        assert scheduler.take() == tickets.pop(0)
        scheduler.advance()
        tickets += admit_all(scheduler)
    assert (scheduler.version, [ticket.min_version for ticket in tickets]) == (5, [3, 4, 5])
    for ticket in tickets:
        with pytest.raises(ValueError, match="version 2 is too old"):
            scheduler.finish(ticket, 2)
    scheduler.finish(tickets[2], 5)
    assert scheduler.take() is None, "the group of version 3 has only this step left"
    scheduler.finish(tickets[0], 3)
    assert scheduler.take() == tickets[0]


def test_a_slow_group_is_overtaken_while_a_later_step_can_still_hold_it():
    scheduler = LagScheduler(batch=1, max_lag=3, lead=1, steps=99)
    slow, *quick = admit_all(scheduler)
    for _ in range(3):
        scheduler.finish(quick[0], scheduler.version)
        assert scheduler.take() == quick[0]
        scheduler.advance()
        quick = admit_all(scheduler)
    scheduler.finish(quick[0], 3)
    assert scheduler.take() is None
    scheduler.finish(slow, 0)
    assert scheduler.take() == slow


def test_a_resumed_and_paused_trainer_admits_only_its_lead():
    assert len(admit_all(LagScheduler(batch=4, max_lag=1, lead=1, steps=999, version=100))) == 8


def test_submitted_prompts_go_first_and_a_resume_draws_each_unsettled_one_once():
    ledger = Ledger(8, seed=0, shuffle=False)
    assert ledger.draw() == (0, 0)
    ledger.submit(3)
    assert [ledger.draw(), ledger.draw()] == [(0, 8), (0, 9)]
    ledger.settle(0, 9, "trained")
    resumed = Ledger(8, 0, False, ledger.state())
    resumed.submitted = 4  # One came after the checkpoint.
    assert resumed.waiting == 3
    assert [resumed.draw()[1] for _ in range(5)] == [8, 10, 11, 0, 1]


def test_a_resume_hands_out_exactly_what_was_not_trained():
    ledger = Ledger(8, seed=0, shuffle=False)
    assert [ledger.draw()[1] for _ in range(6)] == [0, 1, 2, 3, 4, 5]
    for row in 0, 2:
        ledger.settle(0, row, "trained")
    resumed = Ledger(8, 0, False, ledger.state())
    resumed.draw()
    again = Ledger(8, 0, False, resumed.state())
    assert [again.draw() for _ in range(7)] == [
        (0, 1),
        (0, 3),
        (0, 4),
        (0, 5),
        (0, 6),
        (0, 7),
        (1, 0),
    ]
    assert again.outcomes == {"trained": 2}


def test_the_shuffled_order_never_changes_as_checkpoints_rely_on_it():
    ledger = Ledger(6, seed=7, shuffle=True)
    assert [ledger.draw()[1] for _ in range(12)] == [1, 3, 5, 0, 4, 2, 3, 2, 0, 1, 5, 4]
