"""A deferred try and its remote runs, as a person sees them."""

import json

import pytest

from airflow_managed_agents.inspection import settle, view
from airflow_managed_agents.inspection.export import export
from airflow_managed_agents.inspection.report import report
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.replay import events as ev
from tests.replay.story import answered, began, failed, started
from tests.support.tries import KEY

DAY = 86_400.0
RECIPE = {"class": "agents.Research", "arguments": {"conn_id": "research"}}
TOOLS = {
    "ask": {"platform": "p", "agent": "a", "mode": "replayable", "recipes": [RECIPE]},
    "pay": {"platform": "p", "agent": "b", "mode": "at_most_once", "recipes": [RECIPE]},
}
SENT = [
    began(at=DAY, tools=TOOLS),
    started("a", at=DAY),
    ev.RemoteRunStarted(at=DAY, call="a", run_id="run-a"),
    started("p", at=DAY + 1, number=2, tool="pay", at_most_once=True),
    ev.RemoteRunStarted(at=DAY + 1, call="p", run_id="run-p"),
]
DEFERRED = [*SENT, ev.Deferred(at=DAY + 60, runs=["a", "p"], until=DAY + 3600, due="timeout")]
WOKE = [*DEFERRED, ev.Woke(at=DAY + 660, why="ended")]


def stored(events):
    parts = format.encode(events, durable=True)
    return {streams.part_key("try-1", index): part for index, part in enumerate(parts)}


def looked_at(values, state, try_number=1, max_tries=3):
    return view.read(values, view.TaskState(state, try_number, max_tries))


def shown(found):
    bodies = Bodies({}.get)
    return "\n".join(report(found, KEY, bodies, every=False)), json.loads("".join(export(found, KEY, bodies)))


def test_no_recipe_is_shown():
    found = looked_at(stored(DEFERRED), "deferred")
    assert "conn_id" not in repr([shown(found), found.tries[0].tools])


def test_a_deferred_try_says_what_it_waits_for_and_until_when():
    text, data = shown(looked_at(stored(DEFERRED), "deferred"))
    assert "no worker since 1970-01-02 00:01:00 UTC. It waits for 2 remote runs" in text
    assert "or at 1970-01-02 01:00:00 UTC, when a timeout is up." in text
    assert "Run run-p of pay (call 2, at most once, sent 1970-01-02 00:00:01 UTC)" in text
    assert "managed-agents cancel" not in text
    (one,) = data["tries"]
    assert (one["outcome"], data["next_try"], data["unknown"]) == ("deferred", None, [])
    assert one["deferrals"]["open"] == {"since": DAY + 60, "runs": ["a", "p"], "until": DAY + 3600, "due": "timeout"}
    assert {(call["state"], call["status"], call["waits_for"]) for call in one["calls"]} == {
        ("in_flight", "waiting", "run")
    }
    assert [(run["run_id"], run["since"]) for run in data["runs"]] == [("run-a", DAY), ("run-p", DAY + 1)]


@pytest.mark.parametrize(
    ("due", "until", "said"),
    [
        ("sleep", 2 * DAY, "until 1970-01-03 00:00:00 UTC, when a sleep ends"),
        ("sleep", 1e18, "until 9999-12-31"),
        ("quota", 2 * DAY, "when a quota allows the next call"),
    ],
)
def test_a_try_may_wait_for_time_alone(due, until, said):
    events = [*SENT[:2], failed("throttled", "no", "a"), ev.Deferred(at=DAY, runs=[], until=until, due=due)]
    found = looked_at(stored(events), "deferred")
    assert said in shown(found)[0]
    assert [(row.status, row.waits_for) for row in found.tries[0].calls] == [("waiting", "quota")]


@pytest.mark.parametrize("state", ["deferred", "scheduled", "queued"])
def test_a_task_between_two_workers_is_not_at_rest(state):
    found = looked_at(stored(DEFERRED), state)
    assert found.tries[0].outcome == "deferred"
    assert ("It has been woken" in shown(found)[0]) == (state != "deferred")
    with pytest.raises(settle.Refused, match=state):
        settle.settlement(found, "a", "fail", by=None, at=0)
    with pytest.raises(settle.Refused, match=state):
        settle.cancellation(found, ["a"], by=None, at=0)


@pytest.mark.parametrize("task", [("failed", 1, 3), (None, 1, 4), ("queued", 2, 4)], ids=["marked", "cleared", "next"])
def test_a_try_that_never_woke_is_not_taken_for_a_killed_worker(task):
    found = looked_at(stored(DEFERRED), *task)
    text, data = shown(found)
    assert (found.tries[0].outcome, data["unknown"]) == ("stopped", [])
    assert "never woke: the task was marked or cleared" in text
    assert "re-attaches to 2 and sends none again. 1 run may have been cancelled" in text
    assert [row.status for row in found.tries[0].calls] == ["in_flight"] * 2
    assert (f"2 remote runs may still be going. To stop them: {KEY.command('cancel')}" in text) == found.task.at_rest


def test_a_worker_that_is_killed_after_a_waking_has_had_no_run_cancelled():
    found = looked_at(stored(WOKE), "failed")
    assert found.tries[0].outcome == "interrupted"
    assert "cancelled" not in found.next_try.summary


def test_a_finished_try_says_how_often_and_how_long_it_was_deferred():
    again = [ev.Deferred(at=DAY + 700, runs=["p"]), ev.Woke(at=DAY + 1000, why="ended")]
    end = [answered("p", number=2, tool="pay"), ev.RunEnded(at=DAY + 1001, outcome="succeeded")]
    text, data = shown(looked_at(stored([*WOKE, answered("a"), *again, *end]), "success"))
    assert "It was deferred 2 times, for 15 min in all." in text
    assert (data["tries"][0]["deferrals"], data["runs"]) == ({"count": 2, "seconds": 900, "open": None}, [])


def test_a_cancelled_call_is_no_settled_one_and_its_run_can_be_cancelled_again():
    values = stored(DEFERRED)
    for _ in range(2):
        values |= settle.cancellation(looked_at(values, "failed"), ["a", "p"], by="ann", at=2 * DAY)
    found = looked_at(values, "failed")
    assert [(row.status, row.settled, row.told_to_stop.by) for row in found.tries[0].calls] == [
        ("in_flight", None, "ann"),
        ("unknown", None, "ann"),
    ]
    assert "its run was cancelled" in found.unknown[0].error
    assert settle.choices(found, "p") == ["answer", "resend", "fail"]
    assert [(run.run_id, run.recipe) for run in found.runs] == [("run-a", RECIPE), ("run-p", RECIPE)]
    assert "2 remote runs may have been cancelled. To make sure:" in shown(found)[0]


def test_settling_and_cancelling_take_nothing_of_each_other():
    found = looked_at(stored([*WOKE, answered("a")]), "failed")
    with pytest.raises(settle.Refused, match="use `managed-agents cancel`"):
        settle.settlement(found, "p", "cancel", by=None, at=0)
    with pytest.raises(settle.Refused, match="'a' has no remote run"):
        settle.cancellation(found, ["p", "a"], by=None, at=0)
