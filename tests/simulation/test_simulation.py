"""The simulation passes, repeats itself, and fails when a rule of replay is switched off."""

from collections import Counter

import pytest

from airflow_managed_agents.workflow import inbox, replay
from airflow_managed_agents.workflow.dispatch import Dispatcher
from tests.simulation import audit
from tests.simulation.scenario import simulate
from tests.simulation.virtual import quick_tries

SEEDS = range(300)


@pytest.fixture(autouse=True)
def _quick_tries():
    with quick_tries():
        yield


def test_the_invariants_hold():
    tally = sum((simulate(seed).tally for seed in SEEDS), Counter())
    faults = [
        f"{fault} {when} a {what}"
        for fault in ("killed", "stopped", "superseded", "failed writes")
        for when in ("before", "after")
        for what in ("write", "send")
    ]
    others = ["clear", "edit", "undo", "answer", "resend", "release", "replayed", "reattached", "started over"]
    assert [what for what in faults + others if not tally[what]] == []
    assert tally["finished"] >= 0.98 * len(SEEDS)


def test_a_seed_decides_everything():
    for seed in range(10):
        first, second = simulate(seed), simulate(seed)
        assert (first.story, first.store.values) == (second.story, second.store.values)


def deliver_before_committing(patch):
    take = inbox.Inbox.take
    patch(inbox.Inbox, "take", lambda *args: (delivery := take(*args)) and delivery._replace(unstored=False))


def deliver_in_any_order(patch):
    patch(replay.History, "order", lambda history, scope: [])


def send_without_a_stored_mark(patch):
    async def nothing():
        pass

    init = Dispatcher.__init__

    def without_commit(dispatcher, *args, **options):
        init(dispatcher, *args, **options)
        dispatcher._commit = nothing

    patch(Dispatcher, "__init__", without_commit)


def send_an_unknown_outcome_again(patch):
    decide = replay.decide
    patch(
        replay,
        "decide",
        lambda record, mode, **facts: decide(record, mode.replace("at_most_once", "replayable"), **facts),
    )


def hold_nothing_back(patch):
    patch(replay.History, "must_match", lambda history, scope, tools: {})


def carry_on_any_conversation(patch):
    patch(replay.History, "broken_conversations", lambda *args: [])
    patch(replay.History, "why_start_over", lambda *args: None)


@pytest.mark.parametrize(
    ("switch_off", "invariant"),
    [
        (deliver_before_committing, audit.PAID_AGAIN),
        (deliver_in_any_order, audit.PAID_AGAIN),
        (deliver_in_any_order, audit.UNFINISHED),
        (send_without_a_stored_mark, audit.SENT_TWICE),
        (send_an_unknown_outcome_again, audit.SENT_TWICE),
        (hold_nothing_back, audit.SENT_TWICE),
        (carry_on_any_conversation, audit.WRONG_RESULT),
    ],
)
def test_it_fails_without_a_rule(monkeypatch, switch_off, invariant):
    def broken(seed):
        try:
            simulate(seed)
        except audit.Violation as violation:
            return violation.invariant
        return None

    switch_off(monkeypatch.setattr)
    assert invariant in map(broken, SEEDS)
