"""The replay rules as tables: a journal's events go in, and a decision comes out."""

import pytest

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.rules import Action, decide, needs_settling, open_try
from tests.replay.story import ANSWERED, NAMED, SEEN, began, failed, record_after, settled, started

REPLAY, SEND, REATTACH, SETTLE = Action.REPLAY, Action.SEND, Action.REATTACH, Action.SETTLE
RAISED = ev.ScriptEnded(outcome="raised")
REJECTED = failed("rejected", "yes")
LATER_ACTION = started("other", at_most_once=True, seen=1)

# What followed a call's start, and what a retry does in each mode: default, replayable, at_most_once.
DECISIONS = {
    "in flight": ([], SEND, SEND, SETTLE),
    "in flight, with a run's id": ([NAMED], SEND, REATTACH, REATTACH),
    "answered": ([ANSWERED], SEND, REPLAY, REPLAY),
    "abandoned": ([failed("abandoned", "maybe")], SEND, SEND, SETTLE),
    "never left": ([failed("unsent", "no")], SEND, SEND, SEND),
    "throttled": ([failed("throttled", "no")], SEND, SEND, SEND),
    "no connection": ([failed("transient", "no")], SEND, SEND, SEND),
    "a 503": ([failed("transient", "maybe")], SEND, SEND, SETTLE),
    "cut off, with a run's id": ([NAMED, failed("transient", "yes")], SEND, REATTACH, REATTACH),
    "its run is lost": ([NAMED, failed("lost", "yes")], SEND, SEND, SETTLE),
    "bad credentials": ([failed("terminal", "no")], SEND, SEND, SEND),
    "rejected, and not yet seen": ([REJECTED], SEND, SEND, SETTLE),
    "rejected, and caught": ([REJECTED, SEEN], SEND, REPLAY, SETTLE),
    "rejected, and the script raised": ([REJECTED, SEEN, RAISED], SEND, SEND, SETTLE),
    "caught, then a clear": ([REJECTED, SEEN, began(resumed=True, cleared=True)], SEND, SEND, SETTLE),
    "caught before an action": ([REJECTED, SEEN, LATER_ACTION, RAISED], SEND, REPLAY, SETTLE),
}


@pytest.mark.parametrize("case", DECISIONS)
def test_what_a_retry_does_with_a_recorded_call(case):
    events, *expected = DECISIONS[case]
    actions = [
        decide(record_after(*events, at_most_once=mode == "at_most_once"), mode)[0]
        for mode in ("default", "replayable", "at_most_once")
    ]
    assert actions == expected


@pytest.mark.parametrize(
    ("events", "mode", "facts", "action"),
    [
        (None, "at_most_once", {}, SEND),
        (None, "at_most_once", {"could_repeat": True}, Action.HOLD),
        (None, "replayable", {"could_repeat": True}, SEND),
        ([ANSWERED], "at_most_once", {"could_repeat": True}, REPLAY),
        ([ANSWERED], "replayable", {"misfit": True}, SEND),
        ([ANSWERED], "at_most_once", {"misfit": True}, SETTLE),
        ([ANSWERED], "default", {"paid_for": True}, REPLAY),
        (None, "replayable", {"cannot_continue": "it expired"}, Action.START_OVER),
        ([ANSWERED], "replayable", {"cannot_continue": "it expired"}, REPLAY),
        ([settled("answer")], "at_most_once", {}, REPLAY),
        ([settled("resend")], "at_most_once", {}, SEND),
        ([settled("release")], "at_most_once", {}, SETTLE),
        ([ANSWERED, settled("resend")], "at_most_once", {}, REPLAY),
    ],
)
def test_what_else_bears_on_a_decision(events, mode, facts, action):
    record = None if events is None else record_after(*events, at_most_once=mode == "at_most_once")
    assert decide(record, mode, **facts)[0] is action


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([ANSWERED], False),
        ([ev.CallAnswered(call="c", number=1, tool="ask", misfit="bad_output: no")], True),
        ([failed("transient", "no")], False),
        ([failed("transient", "maybe")], True),
        ([NAMED, failed("transient", "yes")], False),
        ([NAMED, failed("lost", "yes")], True),
        ([REJECTED], True),
    ],
)
def test_which_endings_need_settling(events, expected):
    record = record_after(*events, at_most_once=True)
    assert (needs_settling(record, "at_most_once"), needs_settling(record, "replayable")) == (expected, False)


SUCCEEDED, DAMAGED, ACTED = ev.RunEnded(outcome="succeeded"), ev.Damaged(problem="gone"), started(at_most_once=True)
RETRY, CLEAR = 3, 4  # What max_tries then is.


@pytest.mark.parametrize(
    ("events", "max_tries", "on_clear", "guarded", "action"),
    [
        ([], RETRY, "auto", False, "first"),
        ([began()], RETRY, "restart", False, "resume"),
        ([began(), SUCCEEDED], RETRY, "auto", False, "resume"),
        ([began()], CLEAR, "auto", False, "resume"),
        ([began()], CLEAR, "restart", False, "restart"),
        ([began(), SUCCEEDED], CLEAR, "auto", False, "restart"),
        ([began(), SUCCEEDED], CLEAR, "resume", False, "resume"),
        ([began(), ACTED, SUCCEEDED], CLEAR, "restart", False, "resume"),
        ([began(), DAMAGED], RETRY, "auto", False, "restart"),
        ([began(), DAMAGED], RETRY, "auto", True, "refuse"),
        ([began(), ACTED, DAMAGED], RETRY, "auto", False, "refuse"),
        ([DAMAGED], RETRY, "auto", True, "refuse"),
    ],
)
def test_how_a_try_opens(events, max_tries, on_clear, guarded, action):
    assert open_try(History(events), 2, max_tries, on_clear, guarded).action == action
