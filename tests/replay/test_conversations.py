"""When a vendor's session can take another turn."""

import pytest

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from tests.replay.story import answered, began, failed, started

CHAT = ("", "ask", "chat")
FIRST = [started("1", conversation="chat", at=1), answered("1", at=10)]
SECOND = started("2", conversation="chat", parent="1", at=20)


@pytest.mark.parametrize(
    ("events", "now", "can_follow_the_first", "broken"),
    [
        ([], 109, True, False),
        ([], 110, False, False),
        ([SECOND], 30, False, True),
        ([SECOND, ev.RemoteRunStarted(call="2", run_id="r")], 30, False, False),
        ([SECOND, answered("2", at=21)], 30, False, False),
        ([SECOND, failed("transient", "maybe", "2")], 30, False, True),
        ([SECOND, failed("transient", "no", "2", at=21)], 109, True, False),
        ([SECOND, failed("transient", "no", "2", at=21)], 110, False, False),
        ([ev.ConversationRestarted(tool="ask", conversation="chat", why="")], 30, False, False),
    ],
)
def test_a_session_with_a_lifetime_of_100_seconds(events, now, can_follow_the_first, broken):
    conversations = History([began(), *FIRST, *events]).conversations
    assert (conversations.why_start_over(CHAT, "1", 100, now) is None) == can_follow_the_first
    assert conversations.broken("") == [CHAT] * broken


def test_a_new_first_turn_forgets_the_old_turns():
    history = History([began(), *FIRST, SECOND, started("3", conversation="chat")])
    assert list(history.records) == ["3"]
