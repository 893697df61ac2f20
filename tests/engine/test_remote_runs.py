"""A run that the vendor has named is collected or cancelled, and never forgotten or started without end."""

import pytest

from airflow_managed_agents.exceptions import RunLost, TerminalAgentError
from airflow_managed_agents.testing.fake_agent import FakeAgent
from tests.engine.cast import NEVER, Chat, fails
from tests.support.recorded import outage
from tests.support.tries import Killed
from tests.support.tries import VirtualTask as Task


def test_a_run_that_invoke_itself_calls_lost_is_sent_once():
    task = Task("await ask('a')", [ask := FakeAgent("ask", [RunLost("gone")] * 5, replayable=True)], max_calls=1)
    fails(task, RunLost)
    assert ask.prompts == ["a"]


@pytest.mark.parametrize("mode", ["replayable", "at_most_once"])
@pytest.mark.parametrize("error", [TerminalAgentError("401"), ValueError("the poll is not JSON")])
def test_a_failure_to_collect_a_run_keeps_its_id(monkeypatch, mode, error):
    async def refuse(run_id):
        raise error

    task = Task("await ask('a')", [chat := Chat({"a": NEVER}, runs={}, **{mode: True})])
    with pytest.raises(Killed):
        task.run(kill_when=lambda: chat.prompts)
    with monkeypatch.context() as patch:
        patch.setattr(chat, "reattach", refuse)
        fails(task, (TerminalAgentError, ValueError))
    task.clear()
    assert (task.run(), chat.prompts) == ("a", ["a"])


@pytest.mark.parametrize("durable", [True, False])
def test_a_run_is_cancelled_when_its_call_fails_over(durable):
    first = Chat({"a": outage()}, runs={}, replayable=True, fallback=[FakeAgent("standby")])
    assert (Task("await ask('a')", [first]).run(durable=durable), first.cancelled) == ("standby(a)", ["1"])
