"""What a person is shown of journals that the real engine wrote. Each forecast is checked against the next try."""

import asyncio
from collections import Counter

import pytest

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached, TransientAgentError
from airflow_managed_agents.inspection import view
from airflow_managed_agents.inspection.account import Counts
from airflow_managed_agents.inspection.tries import Totals, fold
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.testing.fake_agent import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import ReplayError, ScriptError, UnknownOutcome
from tests.support.recorded import outage, seen, stopped_on_a_ticket
from tests.support.tries import Killed, Task, VirtualTask

MIXED = """\
import asyncio
async def one(prompt):
    try:
        return await ask(prompt)
    except (AgentRejected, AgentFailed):
        return None
await asyncio.gather(*[one(p) for p in ["fine", "rude", "crash", "down"]])
"""


def mixed(**options):
    failures = {"rude": AgentRejected("content_filter: no"), "crash": AgentFailed("crashed: oops")}
    outages = [outage()]
    agent = FakeAgent(
        "ask",
        lambda prompt: outages.pop() if prompt == "down" and outages else failures.get(prompt, prompt.upper()),
        delay=lambda prompt: 0.1 if prompt == "down" else 0.02,
        **options,
    )
    task = VirtualTask(MIXED, [agent])
    with pytest.raises(TransientAgentError):
        task.run()
    return task, agent


def states(one):
    return [row.state for row in one.calls]


def steps(found):
    return Counter(step for step, _ in found.next_try.calls.values())


def test_each_call_has_its_state_in_each_try():
    task, _ = mixed(replayable=True)
    task.run()
    first, second = seen(task, "success").tries
    assert (first.outcome, first.retryable, states(first)) == ("failed", True, ["sent", "rejected", "failed", "failed"])
    assert (second.outcome, states(second)) == ("succeeded", ["replayed"] * 3 + ["sent"])
    assert "503" in first.calls[3].error
    assert second.calls[3].why == "failed before"
    assert (second.calls[0].arguments, second.calls[0].answer) == ({"prompt": "fine"}, "FINE")
    assert second.calls[1].error == "content_filter: no"
    assert Totals.of(second.calls).saved_seconds == pytest.approx(sum(r.seconds for r in first.calls[:3]), abs=0.001)


@pytest.mark.parametrize(
    ("replayable", "state", "sent"), [(True, "up_for_retry", 1), (True, "failed", 3), (False, "up_for_retry", 4)]
)
def test_the_forecast_is_what_the_next_try_does(replayable, state, sent):
    task, agent = mixed(replayable=replayable)
    found = seen(task, state)
    assert steps(found) == +Counter(send=sent, replay=4 - sent)
    assert f"sends {sent} again" in found.next_try.summary
    if state == "failed":
        task.clear()
        assert seen(task, "queued").next_try == found.next_try
    task.run()
    assert len(agent.prompts) == 4 + sent


@pytest.mark.parametrize(
    ("mode", "on_clear", "action", "sent"),
    [
        ("replayable", "auto", "restart", 2),
        ("replayable", "resume", "resume", 1),
        ("at_most_once", "auto", "resume", 1),
    ],
)
def test_the_forecast_is_what_clearing_a_success_does(mode, on_clear, action, sent):
    agent = FakeAgent("ask", **{mode: True})
    task = Task('await ask("a")', [agent])
    task.run(on_clear=on_clear)
    assert seen(task, "success").next_try.action == action
    task.clear()
    task.run(on_clear=on_clear)
    assert len(agent.prompts) == sent


def test_the_forecast_knows_that_a_failed_turn_starts_its_conversation_over():
    agent = FakeAgent("ask", by_prompt={"c": [Fail.CRASHED, "fine"]}, conversations=True, replayable=True)
    task = Task("for prompt in 'abc':\n    await ask(prompt, conversation='x')", [agent])
    with pytest.raises(AgentFailed):
        task.run()
    assert "replays 0 calls and sends 3 again" in seen(task, "up_for_retry").next_try.summary
    task.run()
    assert agent.prompts == list("abcabc")


def test_the_forecast_leaves_out_the_calls_that_an_edit_removed():
    agent = FakeAgent("ask", by_prompt={"b": Fail.CRASHED, "d": [Fail.CRASHED, "fine"]}, replayable=True)
    task = Task("for prompt in prompts:\n    await ask(prompt)", [agent])
    for prompts in ("kab", "kcd"):
        with pytest.raises(AgentFailed):
            task.run({"prompts": prompts})
    assert "replays 2 calls and sends 1 again" in seen(task, "up_for_retry").next_try.summary
    task.run({"prompts": "kcd"})
    assert (len(task.of("call_replayed")), agent.prompts) == (2, list("kabcdd"))


def test_the_forecast_keeps_the_calls_that_an_edited_script_has_not_reached():
    faults = {"c": [Fail.CRASHED, "fine"], "new": [Fail.CRASHED, "fine"]}
    task = Task("for p in prompts:\n    await ask(p)", [FakeAgent("ask", by_prompt=faults, replayable=True)])
    for first in ("old", "new"):
        with pytest.raises(AgentFailed):
            task.run({"prompts": [first, "a", "b", "c"]})
    assert "replays 2 calls and sends 2 again" in seen(task, "up_for_retry").next_try.summary
    task.run({"prompts": ["new", "a", "b", "c"]})
    assert len(task.of("call_replayed")) == 2


def test_a_run_that_is_not_durable_shows_calls_but_no_text():
    task = Task('await ask("private")', [FakeAgent("ask")])
    task.run(durable=False)
    found = seen(task, "success")
    (row,) = found.tries[0].calls
    assert (row.state, row.arguments, row.answer) == ("sent", None, None)
    assert "not durable" in found.next_try.summary


def test_an_unknown_outcome_is_listed_with_its_prompt_and_line():
    task, _ = stopped_on_a_ticket()
    with pytest.raises(UnknownOutcome):
        task.run()
    found = seen(task)
    (row,) = found.unknown
    assert row is found.tries[1].calls[1]
    assert (row.arguments, found.tries[1].scripts[0].failing_line) == ({"prompt": "unusual"}, 2)
    assert found.next_try.action == "stop"


@pytest.mark.parametrize(("options", "afterwards"), [({"at_most_once": True}, "unknown"), ({}, "in_flight")])
def test_a_call_in_flight_is_unknown_only_once_its_try_is_over(options, afterwards):
    agent = FakeAgent("ask", lambda prompt: asyncio.Event().wait() if prompt == "hang" else "ok", **options)
    task = VirtualTask('import asyncio\nawait asyncio.gather(ask("quick"), ask("hang"))', [agent])
    with pytest.raises(Killed):
        task.run(kill_when=lambda: agent.prompts)
    running, over = seen(task, "running"), seen(task, "up_for_retry")
    assert (running.tries[0].outcome, states(running.tries[0])) == ("running", ["sent", "in_flight"])
    assert (running.unknown, running.next_try) == ([], None)
    assert (over.tries[0].outcome, states(over.tries[0])) == ("interrupted", ["sent", afterwards])


def test_a_call_that_never_arrived_is_not_unknown():
    task = Task('await ask("a")', [FakeAgent("ask", [outage(Reached.NO)], at_most_once=True)])
    with pytest.raises(TransientAgentError):
        task.run()
    assert (seen(task).unknown, steps(seen(task))) == ([], {"send": 1})


def test_an_answer_that_fits_a_corrected_type_is_no_longer_unknown():
    task = Task('await ask("a")', [FakeAgent("ask", '"T-1"', at_most_once=True, output_type=int)])
    with pytest.raises(UnknownOutcome):
        task.run()
    assert len(seen(task).unknown) == 1
    task.toolsets = [FakeAgent("ask", at_most_once=True, output_type=str)]
    assert task.run() == "T-1"
    assert seen(task, "success").unknown == []


@pytest.mark.parametrize(
    ("script", "answer", "line"),
    [
        ('a = await ask("a")\nb = {}[a]\nb', "x", 2),
        ('a = 1\nb = 2\nawait ask("a")', outage(), 3),
        ('a = await ask("a")\nb = 1\n[a, float("nan")]', "x", 3),
    ],
)
def test_the_failing_line_is_marked(script, answer, line):
    task = Task(script, [FakeAgent("ask", [answer])])
    with pytest.raises((ScriptError, TransientAgentError)):
        task.run()
    assert seen(task).tries[0].scripts[0].failing_line == line


def test_damage_is_reported_and_stops_a_guarded_task():
    task, _ = stopped_on_a_ticket()
    task.store.values["managed-agents/try-1/1"]["data"] += "x"
    found = seen(task)
    assert (found.damage, found.next_try.action) == (["managed-agents/try-1/1 is damaged"], "stop")
    with pytest.raises(ReplayError):
        task.run()


def test_keys_of_others_and_references_are_told_apart():
    reference, state = {"__airflow_state_ref__": "s3://bucket/1"}, view.TaskState("failed", 1, 0)
    other = view.read({"cursor": reference}, state)
    assert (other.custom_backend, other.tries, other.next_try) == (False, [], None)
    assert view.read({"managed-agents/try-1/0": reference}, state).custom_backend


def test_a_throttled_call_is_one_row_and_a_corrected_script_keeps_the_failed_one():
    call = {"call": "c.0", "number": 1, "tool": "ask"}
    events = [
        ev.ScriptStarted(scope="2", source="boom", filename="script 1"),
        ev.ScriptEnded(scope="2", outcome="raised", line=1),
        ev.ScriptStarted(scope="2", source="await ask('a')", filename="script 2"),
        ev.ScriptStarted(scope="in the background", source="1", filename="script 3"),
        ev.CallStarted(**call, scope="2"),
        ev.CallFailed(**call, outcome="throttled", reached="no", error="429"),
        ev.CallStarted(**call, scope="2"),
        ev.CallAnswered(**call, input_tokens=3, output_tokens=4, request_id="r-1"),
    ]
    assert states(fold(1, events[:6], durable=True, running=True)) == ["in_flight"]
    one = fold(1, events, durable=True, running=False)
    (row,) = one.calls
    assert (row.state, row.throttles, row.error, row.request_id, row.scope) == ("sent", 1, None, "r-1", "2")
    assert one.account.by_tool == {"ask": Counts(sent=1, answered=1, throttled=1, input_tokens=3, output_tokens=4)}
    assert ([script.failing_line for script in one.scripts], one.script_of(row)) == ([1, None, None], 1)
