"""A retry of a table pays only for what changed, and has no side effect twice."""

import pytest

from airflow_managed_agents import AgentRejected
from airflow_managed_agents.exceptions import (
    Reached,
    ReplayError,
    ScriptError,
    TransientAgentError,
    UnknownOutcome,
    WorkflowError,
)
from airflow_managed_agents.inspection.account import Account
from airflow_managed_agents.tables.row_type import RowType
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.engine.cast import settle
from tests.engine.table_cast import LABEL, Ticket, ask, labels, tickets
from tests.support.tries import Killed

PAY = "{'id': row['id'], 'paid': await pay(row['text'], key=row['id'])}"


def payer(**options):
    return FakeAgent("pay", at_most_once=True, **options)


def test_a_killed_run_repays_only_what_was_in_flight_and_writes_the_same_files(table):
    task = table(LABEL, agent := ask(by_prompt={"t11": [Fail.REJECTED, "ok"]}, delay=1), rows=tickets(100))
    with pytest.raises(Killed):
        task.run(kill_when=lambda: len(agent.calls) > 50)
    assert task.written() is None
    task.run()
    assert len(agent.calls) == 100 + 16
    assert task.written() == [label for label in labels(100) if label["id"] != 11]
    assert [row["id"] for row in task.written("failure_path")] == [11]


def test_after_an_outage_the_other_rows_finish_and_the_retry_sends_one_call(table):
    task = table(LABEL, agent := ask(by_prompt={"t29": [Fail.OUTAGE, "ask(t29)"]}), rows=tickets(60))
    with pytest.raises(TransientAgentError):
        task.run()
    assert len(agent.calls) == 60
    task.run()
    assert agent.prompts[60:] == ["t29"]
    assert task.written() == labels(60)


def test_adding_removing_and_reordering_rows_pays_for_the_new_ones(table):
    twin = {"text": "t3", "id": 3}
    task = table(LABEL, agent := ask(), rows=tickets(20))
    task.run()
    task.options["rows"] = [{"id": 50, "text": "new"}, *reversed(tickets(20)[2:]), twin]
    task.run()
    assert agent.prompts[20:] == ["new", "t3"]
    assert [result["id"] for result in task.written()] == [50, *range(19, 1, -1), 3]


def test_an_edit_pays_for_its_new_calls(table):
    task = table(LABEL, agent := ask(), rows=tickets(20))
    task.run()
    task.script = f"if row['id'] == 4: await ask('more')\n{LABEL} | {{'v': 2}}"
    task.run()
    assert agent.prompts[20:] == ["more"]
    assert task.written() == [label | {"v": 2} for label in labels(20)]


def test_a_row_that_is_replayed_whole_is_stored_as_a_count(table):
    task = table(LABEL, ask(tokens=(2, 3)), rows=tickets(40))
    task.run()
    task.options["rows"] = tickets(41)
    task.run()
    stored, live = Account(), Account()
    for account, events in ((stored, second := task.stored().tries[2].events), (live, task.events)):
        for event in events:
            account.apply(event)
    assert len(second) < 20
    assert stored.by_tool["ask"].as_data() == live.by_tool["ask"].as_data()
    assert (stored.by_tool["ask"].replayed, stored.rows.succeeded, stored.rows.replayed) == (40, 41, 40)
    task.run()
    assert not task.of("call_started")


def test_a_retry_repeats_each_rows_order_and_time(table):
    script = (
        "import asyncio, time\nbegan = time.time()\n"
        "order = [await each for each in asyncio.as_completed([ask('a'), ask('b')])]\n"
        "{'row': row, 'order': order, 'times': [began, time.time()]}"
    )
    task = table(script, ask(delay=lambda prompt: 2 if prompt == "a" else 1), rows=tickets(30))
    task.run()
    first = task.written()
    for _ in range(2):
        task.machine.epoch += 600
        task.run()
        assert task.written() == first


def test_a_clear_asks_again_for_the_rows_that_failed(table):
    task = table(LABEL, agent := ask(by_prompt={"t3": [Fail.REJECTED, "ask(t3)"]}), rows=tickets(20))
    task.run()
    task.clear()
    assert task.run(on_clear="resume")["failed"] == 0
    assert agent.prompts[20:] == ["t3"]


def test_keys_span_rows_and_tries(table):
    script = "{'paid': await pay('refund', key=row['id'] % 3)}"
    task = table(script, agent := payer(delay=5), rows=tickets(60))
    task.run()
    task.options["rows"] = [{"id": n} for n in range(100, 110)]
    assert task.run()["succeeded"] == 10
    assert sorted(call.key for call in agent.calls) == ["0", "1", "2"]


def test_a_key_that_is_missing_in_one_row_fails_that_row(table):
    task = table(PAY, agent := payer(), rows=[*tickets(2), {"id": None, "text": "x"}])
    task.run()
    assert "needs key=" in task.written("failure_path")[0]["_error"]
    assert len(agent.calls) == 2


def test_an_unknown_outcome_lets_the_other_rows_finish_and_is_settled(table):
    rows = [*tickets(30), {"id": 7, "text": "t7", "again": True}]
    task = table(PAY, agent := payer(by_prompt={"t7": Fail.OUTAGE}), rows=rows)
    with pytest.raises(UnknownOutcome) as error:
        task.run()
    [unknown] = error.value.calls
    settle(task, unknown.call, "answer", "by hand")
    assert task.run()["succeeded"] == 31
    assert len(agent.calls) == 30
    assert task.written()[7] == {"id": 7, "paid": "by hand"}


def test_a_row_that_fails_after_a_side_effect_fails_the_task(table):
    task = table(f"paid = {PAY}\nassert row['id'] != 2\npaid", agent := payer(), rows=tickets(4))
    with pytest.raises(ScriptError) as error:
        task.run()
    assert "had a side effect" in error.value.__notes__[0]
    assert task.written("failure_path") is None
    task.script = PAY
    task.clear()
    assert task.run()["succeeded"] == len(agent.calls) == 4


@pytest.mark.parametrize("texts", [("good", "bad"), ("bad", "good")])
def test_so_does_one_that_waited_for_another_rows_call_with_its_key(table, texts):
    script = "import asyncio\nawait asyncio.gather(pay('refund', key=1), ask(row['text']))\n{}"
    agents = payer(delay=5), ask(by_prompt={"bad": Fail.REJECTED}, delay=1)
    with pytest.raises(Exception, match="AgentRejected") as error:
        table(script, *agents, rows=[{"text": text} for text in texts]).run()
    assert "had a side effect" in " ".join(error.value.__notes__)


@pytest.mark.parametrize("edit", ["script", "row_type"])
def test_so_does_one_whose_side_effect_was_in_an_earlier_try(table, edit):
    task = table(PAY, payer(), rows=[*tickets(3), {"id": "x", "text": "a"}])
    task.run()
    if edit == "script":
        task.script = f"assert row['id'] != 'x'\n{PAY}"
    else:
        task.options["row_type"] = RowType(Ticket)
    with pytest.raises(WorkflowError) as error:
        task.run()
    assert "had a side effect" in error.value.__notes__[0]


def test_a_call_that_was_refused_unsent_is_no_side_effect(table):
    refused = AgentRejected("too_long: no.", reached=Reached.NO)
    assert table(PAY, payer(by_prompt={"t1": refused}), rows=tickets(3)).run()["failed"] == 1


def test_the_same_action_under_a_new_key_is_held_even_in_a_changed_row(table):
    task = table(PAY, agent := payer(), rows=tickets(3))
    task.run()
    task.options["rows"] = [*tickets(2), {"id": 20, "text": "t2"}, {"id": 3, "text": "t3"}]
    with pytest.raises(ReplayError, match="same action in other words"):
        task.run()
    assert sorted(agent.prompts) == ["t0", "t1", "t2", "t3"]
    settle(task, task.of("unasked")[0].calls[0], "release")
    assert task.run()["succeeded"] == 4


def test_a_held_row_goes_on_once_a_later_row_has_asked_for_its_recorded_call(table):
    task = table(PAY, agent := payer(), rows=tickets(80), max_calls=81)
    task.run()
    task.options["rows"] = [{"id": 100, "text": "t79"}, *tickets(80)]
    assert task.run()["succeeded"] == len(agent.calls) == 81
    assert "waiting" in {event.outcome for event in task.of("row_ended")}
    assert task.written()[0]["id"] == 100


def test_each_row_has_its_own_conversation_which_a_retry_goes_on_with(table):
    script = "await ask(row['text'], conversation='c')\n{'a': await ask(f'then {row[\"id\"]}.', conversation='c')}"
    agent = ask(by_prompt={"then 5.": [Fail.UNREACHABLE, "ok"]}, conversations=True)
    task = table(script, agent, rows=tickets(20))
    with pytest.raises(TransientAgentError):
        task.run()
    task.run()
    assert len(agent.calls) == 41
    assert {call.prompt: call.history for call in agent.calls if call.history} == {
        f"then {n}.": (f"t{n}",) for n in range(20)
    }
