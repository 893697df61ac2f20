"""The simulation fails when the engine is broken on purpose, one rule at a time."""

from dataclasses import replace

import pytest

from airflow_managed_agents.engine.inbox import Inbox
from airflow_managed_agents.engine.sender import Sender
from airflow_managed_agents.replay import rules
from airflow_managed_agents.replay.cancellations import Cancellations
from airflow_managed_agents.replay.conversations import Conversations
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.strikes import Strikes
from tests.simulation import audit
from tests.simulation.scenario import simulate


def deliver_before_committing(patch):
    take = Inbox.take
    patch(Inbox, "take", lambda *args: (delivery := take(*args)) and delivery._replace(unstored=False))


def deliver_in_any_order(patch):
    patch(History, "order", lambda history, scope: [])


def send_without_a_stored_mark(patch):
    patch(Sender, "_needs_a_write", lambda *args: False)


def send_an_unknown_outcome_again(patch):
    decide = rules.decide
    patch(
        rules,
        "decide",
        lambda record, mode, **facts: decide(record, mode.replace("at_most_once", "replayable"), **facts),
    )


def hold_nothing_back(patch):
    patch(History, "must_match", lambda history, scope, tools: {})


def carry_on_any_conversation(patch):
    patch(Conversations, "broken", lambda *args: [])
    patch(Conversations, "why_start_over", lambda *args: None)


def forget_cancellations(patch):
    patch(Cancellations, "calls", lambda *args: set())


def count_every_failure(patch):
    patch(Strikes, "in_doubt", lambda *args: False)


def collect_any_run_after_a_clear(patch):
    send = Sender.agent_call
    patch(Sender, "agent_call", lambda *args: replace(send(*args), may_be_cancelled=False))


def forget_earlier_segments(patch):
    patch(History, "is_carried", lambda *args: False)


def broken(seed):
    try:
        simulate(seed)
    except audit.Violation as violation:
        return violation.invariant
    return None


# Each search begins at a seed that has shown the fault. A change to the engine may move it, which only costs time.
@pytest.mark.parametrize(
    ("switch_off", "invariant", "first"),
    [
        (deliver_before_committing, audit.PAID_AGAIN, 7),
        (deliver_in_any_order, audit.PAID_AGAIN, 0),
        (deliver_in_any_order, audit.UNFINISHED, 29),
        (send_without_a_stored_mark, audit.SENT_TWICE, 2),
        (send_an_unknown_outcome_again, audit.SENT_TWICE, 2),
        (hold_nothing_back, audit.SENT_TWICE, 10),
        (carry_on_any_conversation, audit.WRONG_RESULT, 39),
        (forget_cancellations, audit.UNFINISHED, 42),
        (count_every_failure, audit.TOO_SOON, 83),
        (collect_any_run_after_a_clear, audit.WRONG_RESULT, 0),
        (forget_earlier_segments, audit.ASTRAY, 0),
    ],
)
def test_it_fails_without_a_rule(monkeypatch, switch_off, invariant, first):
    switch_off(monkeypatch.setattr)
    assert invariant in map(broken, [*range(first, 300), *range(first)])
