"""Calls that a script cancelled, as a person sees them and as the next try treats them."""

import pytest

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.inspection import settle
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.engine.cast import fails
from tests.support.recorded import seen
from tests.support.tries import TableTask, VirtualTask

TIMEOUT = "try:\n    await asyncio.wait_for(asyncio.gather(slow('a'), slow('b')), 5)\nexcept TimeoutError:\n    pass"
RACE = "losers = [asyncio.create_task(slow(p)) for p in 'ab']\nawait quick('a')\n[each.cancel() for each in losers]"


@pytest.mark.parametrize("in_table", [False, True])
@pytest.mark.parametrize(
    ("script", "replayable", "state", "sent"),
    [
        (TIMEOUT, True, "up_for_retry", 0),
        (TIMEOUT, True, "failed", 2),
        (RACE, True, "up_for_retry", 0),
        (RACE, True, "failed", 0),
        (RACE, False, "up_for_retry", 2),
    ],
    ids=["timeout", "timeout, cleared", "race", "race, cleared", "race, winner not replayable"],
)
def test_the_forecast_knows_whether_they_are_sent_again(script, replayable, state, sent, in_table, tmp_path):
    tools = [
        slow := FakeAgent("slow", delay=100, replayable=True),
        FakeAgent("quick", delay=1, replayable=replayable),
        FakeAgent("down", Fail.OUTAGE, replayable=True),
    ]
    script = f"import asyncio\n{script}\n{{'a': await down('a')}}"
    task = TableTask(script, tools, tmp_path, rows=[{"id": 1}]) if in_table else VirtualTask(script, tools)
    for _ in range(2):
        fails(task, TransientAgentError)
    found, before = seen(task, state), len(slow.calls)
    cancelled = [row for row in found.tries[0].calls if row.tool == "slow"]
    assert [row.status for row in cancelled] == ["cancelled"] * 2
    assert ("does not send the 2 calls that the script cancelled" in found.next_try.summary) == (not sent)
    assert (cancelled[0].call in settle.unanswered(found)) == bool(sent)
    if state == "failed":
        task.clear()
    fails(task, TransientAgentError)
    assert len(slow.calls) - before == sent
    assert f"sends {len(task.of('call_started'))} again" in found.next_try.summary
