"""The log, the page, ``show`` and the metrics give one count, and it is the agent's own."""

import logging

import pytest

from airflow_managed_agents.exceptions import AgentRejected, Reached, TransientAgentError
from airflow_managed_agents.inspection import settle as settling
from airflow_managed_agents.inspection.account import MODEL, Account, Counts, total
from airflow_managed_agents.observe.metrics import Metrics
from airflow_managed_agents.plugin import payload
from airflow_managed_agents.plugin.previews import previews
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.toolsets.failures import Bucket, Failure
from airflow_managed_agents.workflow.errors import ReplayError, ScriptError, UnknownOutcome
from tests.engine.cast import FAN_OUT, NEVER, Chat, agent, desk, fails, settle
from tests.replay import story
from tests.support.metrics import collect_metrics
from tests.support.recorded import outage, seen, stopped_on_a_ticket
from tests.support.tries import Killed
from tests.support.tries import VirtualTask as Task


def statuses(task):
    return [[row.status for row in one.calls] for one in seen(task).tries]


@pytest.mark.parametrize(
    ("events", "counts"),
    [
        ([story.started(), story.ANSWERED], Counts(sent=1, answered=1)),
        ([story.started()], Counts()),
        ([story.started(), story.NAMED], Counts(sent=1)),
        ([story.started(), story.NAMED, story.ANSWERED], Counts(sent=1, answered=1)),
        ([story.started(reattached=True), story.NAMED, story.ANSWERED], Counts(reattached=1, answered=1)),
        (
            [story.started(reattached=True), story.failed("lost", "yes"), story.started(), story.ANSWERED],
            Counts(sent=1, answered=1),
        ),
        ([story.started(), story.failed("throttled", "no")], Counts(throttled=1)),
        ([story.started(), story.failed("unsent", "no")], Counts()),
        ([story.started(), story.failed("transient", "no")], Counts(failed=1)),
        ([story.started(), story.failed("transient", "maybe")], Counts(sent=1, failed=1)),
        ([story.started(), story.answered(misfit="bad_output")], Counts(sent=1, rejected=1)),
        ([ev.OutcomeUnknown(call="c", number=1, tool="ask", reason="")], Counts()),
        ([ev.ModelTurn(number=1, input_tokens=7, seconds=2)], Counts(input_tokens=7)),
        ([ev.ModelTurn(number=1, input_tokens=7, replayed=True)], Counts(saved_tokens=7)),
    ],
)
def test_what_counts(events, counts):
    account = Account()
    for event in events:
        account.apply(event)
    assert total([account]) == counts
    assert (MODEL in account.by_tool) == isinstance(events[0], ev.ModelTurn)


def test_every_reader_gives_the_agents_own_count(monkeypatch, caplog):
    emitted = collect_metrics(monkeypatch)
    chat = Chat({"b": NEVER, "c": NEVER}, runs={})
    task = Task(FAN_OUT + "\nawait ask('d')", [chat], on_event=Metrics())
    with pytest.raises(Killed):
        task.run({"prompts": list("abc")}, kill_when=lambda: len(chat.prompts) == 3)
    task.options["on_event"] = Metrics()
    with caplog.at_level(logging.INFO, "airflow_managed_agents.workflow"):
        task.run({"prompts": list("abc")})
    totals = payload.overview(seen(task), None, 0)["totals"]
    assert (totals["sent"], totals["reattached"], len(chat.prompts)) == (4, 2, 4)
    assert sum(name == "managed_agents.sent" for name, *_ in emitted) == 4
    lines = [line.split()[:4] for line in caplog.messages]
    assert lines[lines.index(["tool", "sent", "re-attached", "replayed"]) + 2] == ["ask", "1", "2", "1"]
    assert statuses(task)[1] == ["replayed", "reattached", "reattached", "sent"]


def test_stopping_again_is_no_call_and_a_settled_call_is_not_unknown():
    task, tickets = stopped_on_a_ticket()
    fails(task, UnknownOutcome)
    assert (seen(task).totals.sent, len(tickets.prompts)) == (2, 1)
    assert statuses(task) == [["sent", "unknown"], ["replayed", "unknown"]]
    settle(task, seen(task).unknown[0].call, "resend")
    task.run()
    assert statuses(task) == [["sent", "settled"], ["replayed", "settled"], ["replayed", "sent"]]


def test_a_throttled_request_is_neither_made_nor_failed(monkeypatch):
    task = Task("await ask('a')", [ask := agent(faults={"a": outage(Reached.NO)})])
    monkeypatch.setattr(
        ask, "classify", lambda error: Failure(Bucket.TRANSIENT, Reached.NO, throttled=True, retry_after=30)
    )
    with pytest.raises(Killed):
        task.run(kill_when=lambda: task.of("call_failed"))
    totals = seen(task).totals
    assert (totals.sent, totals.failed, totals.throttled, statuses(task)) == (0, 0, 1, [["not_sent"]])


def test_the_forecast_knows_of_held_and_released_calls():
    task = Task(FAN_OUT.replace("ask", "ticket"), [tickets := desk()])
    task.run({"prompts": ["A", "B", "C"]})
    task.clear()
    fails(task, ReplayError, edited := {"prompts": ["A", "B, please", "C"]})
    found = seen(task)
    ((before, now),) = found.holds
    assert (before.arguments, now.arguments, found.next_try.action) == (
        {"prompt": "B"},
        {"prompt": "B, please"},
        "stop",
    )
    assert "replays 2 calls and sends none again. It stops at 1 new at-most-once call" in found.next_try.summary
    assert statuses(task)[1] == ["replayed", "replayed", "held"]
    settle(task, before.call, "release")
    assert (seen(task).holds, seen(task).next_try.action) == ([], "resume")
    assert seen(task).next_try.summary.endswith("It also sends 1 new at-most-once call.")
    task.run(edited)
    assert (tickets.prompts[3:], "new at-most-once" in seen(task).next_try.summary) == (["B, please"], False)


@pytest.mark.parametrize(
    ("then", "error", "failed_call"), [("{}['x']", ScriptError, None), ("await ask('down')", TransientAgentError, 2)]
)
def test_a_caught_failure_is_not_blamed_for_the_end(then, error, failed_call):
    source = f"try:\n    await ask('rude')\nexcept AgentRejected:\n    pass\n{then}"
    task = Task(source, [agent(faults={"rude": AgentRejected("no"), "down": outage()})])
    fails(task, error)
    (script,) = seen(task).tries[0].scripts
    assert (script.failed_call, script.failing_line) == (failed_call, 5)


def test_past_max_failures_the_setting_and_the_calls_never_made_are_named():
    source = (
        "import asyncio\nasync def one(p):\n    try:\n        await ask(p)\n    except AgentRejected:\n        pass\n"
    )
    ask = agent(faults={"p": [AgentRejected("no")] * 50}, delay=1)
    task = Task(
        source + "await asyncio.gather(*[one('p') for _ in range(50)])", [ask], max_failures=2, max_concurrency=1
    )
    fails(task, AgentRejected)
    assert seen(task).tries[0].scripts[0].cause == (
        f"More calls were rejected or failed than max_failures=2 allows. {50 - len(ask.prompts)} calls were never made."
    )


def test_a_settlement_must_fit_the_output_type():
    task, _ = stopped_on_a_ticket(output_type=dict[str, int])
    (row,) = (found := seen(task)).unknown
    with pytest.raises(settling.Refused, match=r'no JSON.*schema: .*"type": "integer"'):
        settling.settlement(found, row.call, "answer", "T-1", by=None, at=0)
    task.store.values.update(settling.settlement(found, row.call, "answer", '{"id": 1}', by=None, at=0))
    assert task.run() == {"id": 1}


def test_previews_of_prompts_that_begin_alike_differ_early():
    openings = ["You review claims. Be brief, and say why. " * count for count in (1, 9, 50)]
    prompts = [f"{opening}Claim {n}: {'late ' * 50}" for n in range(12) for opening in openings]
    shown = previews([*prompts, "short", "short", ""])
    assert shown[-3:] == ["short", "short", ""]
    assert all(f"Claim {position // 3}:" in line[:45] for position, line in enumerate(shown[:-3]))
