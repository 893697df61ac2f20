"""One script for each row: results, failed rows and the window."""

import itertools
import logging
import os
import signal

import pytest

from airflow_managed_agents import AgentFailed, AgentRejected, WorkflowTool
from airflow_managed_agents.exceptions import (
    BudgetExceeded,
    ScriptError,
    TerminalAgentError,
    TransientAgentError,
    WorkflowError,
)
from airflow_managed_agents.script.sandbox import Sandbox
from airflow_managed_agents.tables.row_type import RowType
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.threads import Stopped
from tests.engine.table_cast import LABEL, Ticket, ask, labels, tickets


def story(error):
    return "\n".join([str(error.value), *getattr(error.value, "__notes__", ())])


def test_results_are_in_the_rows_order_whatever_the_agents_order(table, tmp_path):
    agent = ask(delay=lambda prompt: 50 - int(prompt[1:]))
    task = table(f"None if row['id'] % 10 == 3 else {LABEL}", agent, rows=tickets(50))
    paths = {f"{name}_path": f"file://{tmp_path}/{name}s.jsonl" for name in ("result", "failure")}
    assert task.run() == {"rows": 50, "succeeded": 45, "skipped": 5, "failed": 0, **paths}
    assert task.written() == [label for label in labels(50) if label["id"] % 10 != 3]
    assert task.written("failure_path") == []
    assert len(agent.calls) == 45


def test_rows_share_no_variable_input_or_chance(table):
    script = (
        "import random, uuid\nseen.append(row['id'])\nawait ask(row['text'])\n"
        "{'seen': seen, 'random': random.random(), 'uuid': str(uuid.uuid4())}"
    )
    task = table(script, ask(), rows=[{"id": 1, "text": "a"}] * 3)
    task.run({"seen": []})
    first = task.written()
    assert [result["seen"] for result in first] == [[1]] * 3
    assert len({result["random"] for result in first}) == len({result["uuid"] for result in first}) == 3
    task.run({"seen": []})
    assert task.written() == first


def test_a_rows_clock_starts_when_the_row_does(table):
    script = "import time\nbegan = time.monotonic()\nawait ask(row['text'])\n{'took': time.monotonic() - began}"
    task = table(script, ask(delay=10), rows=tickets(40), max_concurrency=1)
    task.run()
    assert max(result["took"] for result in task.written()) < 50


def test_only_a_window_of_rows_is_open(table):
    task = table(LABEL, ask(delay=1), rows=tickets(200), max_concurrency=4)
    task.run()
    most = opened = 0
    for event in task.events:
        most = max(most, opened := opened + (event.kind == "row_started") - (event.kind == "row_ended"))
    assert 4 < most <= 13  # In flight, queued with one to spare, and answered.


@pytest.mark.parametrize("wait", ["await research('x')", "await asyncio.sleep(3600)", "time.sleep(3600)"])
@pytest.mark.slow
def test_slow_rows_do_not_stall_the_rest(table, wait):
    research = FakeAgent("research", delay=3600, replayable=True, max_concurrency=2)
    script = f"import asyncio, time\nif row['id'] % 2:\n    {wait}\n{LABEL}"
    task = table(script, ask(delay=1), research, rows=tickets(100), max_concurrency=4)
    task.run()
    began = task.events[0].at
    assert sum(event.at < began + 100 for event in task.of("row_ended")) == 50
    assert task.written() == labels(100)


def test_an_open_row_goes_on_before_a_new_one_starts(table):
    agent = ask(delay=1)
    table("await ask(row['text'])\n{'a': await ask('then')}", agent, rows=tickets(20), max_concurrency=1).run()
    assert agent.prompts.index("then") <= 2


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("await ask('bad')", "AgentRejected: content_filter: ask refused"),
        ("await ask('crash')", "AgentFailed: crashed:"),
        ("row['missing']", "KeyError"),
        ("await ask(row.get('missing'))", "TypeError: ask: "),
        ("big = 'x' * 10**9", "MemoryError"),
        ("return row['id']", "must be a dict or None, not int"),
        ("return {'a': float('nan')}", "JSON cannot hold"),
        ("async with asyncio.timeout(1): await ask('slow')", "AgentFailed: timeout:"),
    ],
)
def test_a_failed_row_is_written_as_it_was_given(table, script, error):
    agent = ask(by_prompt={"bad": Fail.REJECTED, "crash": Fail.CRASHED}, delay=lambda prompt: 9 * (prompt == "slow"))
    task = table(f"import asyncio\nif row['id'] == 2:\n    {script}\n{LABEL}", agent, rows=tickets(5))
    assert task.run()["failed"] == 1
    [failed] = task.written("failure_path")
    assert error in failed.pop("_error")
    assert failed == tickets(5)[2]
    assert task.written() == [label for label in labels(5) if label["id"] != 2]


def test_the_failure_file_is_another_runs_rows(table, tmp_path):
    rows = [*tickets(3), {"id": "x", "text": "t"}]
    table(LABEL, ask(by_prompt={"t1": Fail.REJECTED}), rows=rows, row_type=RowType(Ticket)).run()
    (tmp_path / "failures.jsonl").rename(again := tmp_path / "again.jsonl")
    task = table(LABEL, ask(), rows=again, row_type=RowType(Ticket))
    task.run()
    assert task.written() == [labels(2)[1]]
    assert [row["id"] for row in task.written("failure_path")] == ["x"]


def test_without_a_failure_path_a_failed_row_fails_the_task_and_no_more_start(table):
    agent = ask(by_prompt={"t5": Fail.REJECTED}, delay=1)
    task = table(LABEL, agent, rows=tickets(40), failure_path=None, max_concurrency=2)
    with pytest.raises(AgentRejected) as error:
        task.run()
    assert "In row 6." in story(error)
    assert "set failure_path" in story(error)
    assert task.written() is None
    assert len(agent.calls) < 12


@pytest.mark.parametrize("options", [{"failure_path": None}, {"max_failures": 0}])
def test_a_row_that_cannot_pass_is_refused_before_any_call(table, options):
    task = table(LABEL, agent := ask(), rows=[*tickets(30), {"id": "x"}], row_type=RowType(Ticket), **options)
    with pytest.raises(WorkflowError, match="does not fit row_type"):
        task.run()
    assert not agent.calls


@pytest.mark.parametrize(
    ("count", "options", "allowed"),
    [(30, {}, 10), (300, {}, 15), (100, {"max_failures": 0.29}, 29), (20, {"max_failures": 2}, 2)],
)
def test_max_failures_counts_rows_that_failed_or_caught_a_failure(table, count, options, allowed):
    script = (
        "if row['id'] < bad:\n    for _ in range(2):\n        try: await ask('bad')\n        except AgentRejected:\n"
        "            if row['id'] % 2: raise\n{'id': row['id']}"
    )
    new = lambda: table(script, ask(by_prompt={"bad": Fail.REJECTED}), rows=tickets(count), **options)  # noqa: E731
    with pytest.raises(AgentRejected) as error:
        (task := new()).run({"bad": allowed + 1})
    assert f"{allowed + 1} of {count} rows failed or caught a failure" in story(error)
    assert task.written() is task.written("failure_path") is None
    assert new().run({"bad": allowed})["failed"] == allowed // 2


def test_a_task_whose_rows_all_failed_is_red_and_its_retry_asks_again(table):
    task = table(LABEL, ask([Fail.CRASHED] * 3 + ["ok"]), rows=tickets(3), max_failures=None)
    with pytest.raises(AgentFailed) as error:
        task.run()
    assert "Every row failed (3)" in story(error)
    assert task.run()["succeeded"] == 3


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize(("fail", "kind"), [(Fail.OUTAGE, TransientAgentError), (Fail.TERMINAL, TerminalAgentError)])
def test_an_outage_or_a_terminal_failure_is_never_a_rows_fault(table, fail, kind, durable):
    script = f"try:\n    result = {LABEL}\nexcept Exception:\n    result = None\nresult"
    task = table(script, ask(by_prompt={"t2": fail}), rows=tickets(5))
    with pytest.raises(kind):
        task.run(durable=durable)
    assert task.written() is task.written("failure_path") is None
    assert "failed" not in {event.outcome for event in task.of("row_ended")}


def test_no_more_rows_are_opened_once_their_agent_is_taken_to_be_down(table):
    task = table(LABEL, ask(Fail.OUTAGE), rows=tickets(500))
    with pytest.raises(TransientAgentError):
        task.run()
    assert len(task.of("row_started")) < 100


def test_a_row_that_its_agent_chokes_on_is_given_up(table):
    task = table(LABEL, ask(by_prompt={"t7": Fail.OUTAGE}), rows=tickets(9), give_up_after=2, call_retries=3)
    assert task.run()["succeeded"] == 8
    assert "gave_up:" in task.written("failure_path")[0]["_error"]


@pytest.mark.parametrize(("options", "most"), [({}, 30), ({"max_calls": 7}, 7)])
def test_max_calls_is_the_tasks(table, options, most):
    task = table("while row: await ask('a')\n{}", agent := ask(), rows=tickets(3), **options)
    with pytest.raises(BudgetExceeded, match=f"max_calls={most} "):
        task.run()
    assert len(agent.calls) <= most


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("answer = await ask(row['text'])", "every row would be skipped"),
        ("[await ask(row['text'])]", "must be a dict or None"),
        ("{'a': await pay(row['text'])}", "needs key="),
    ],
)
def test_a_script_that_no_row_could_pass_is_refused_before_any_call(table, script, message):
    task = table(
        script, agent := ask(), WorkflowTool(ask(), name="pay", replayable=False, at_most_once=True), rows=tickets(3)
    )
    with pytest.raises(ScriptError, match=message):
        task.run()
    assert not agent.calls
    assert not task.of("row_started")


def test_an_input_cannot_be_named_row(table):
    with pytest.raises(WorkflowError, match="name for its row"):
        table(LABEL, ask(), rows=tickets(1)).run({"row": 1})


def test_an_empty_table_gives_empty_files_and_a_warning(table, caplog):
    task = table(LABEL, ask(), rows=[])
    assert task.run()["rows"] == 0
    assert task.written() == []
    assert ("airflow_managed_agents.workflow", logging.WARNING, "The table has 0 rows.") in caplog.record_tuples


def test_a_file_that_changes_within_the_try_fails_it_for_a_retry(table, tmp_path):
    (path := tmp_path / "in.csv").write_text("id,text\n1,a\n")
    task = table(LABEL, ask(lambda prompt: path.write_text("id,text\n1,a\n2,b\n") * "x"), rows=path)
    with pytest.raises(Exception, match="changed or went away"):
        task.run()
    assert task.written() is None
    assert task.of("run_ended")[0].retryable


def test_a_stopped_task_writes_nothing(table):
    task = table(LABEL, agent := ask(delay=1), rows=tickets(100))
    task.stop_when = lambda: len(agent.calls) > 40
    with pytest.raises(Stopped):
        task.run()
    assert task.written() is None
    assert len(agent.calls) < 70


def test_the_log_has_progress_with_a_total_and_is_bounded(table, caplog, monkeypatch):
    monkeypatch.setattr("airflow_managed_agents.observe.log._MOST_LINES", 30)
    caplog.set_level(logging.INFO)
    table(LABEL, ask(by_prompt={"t99": Fail.REJECTED}, delay=1), rows=tickets(100), max_concurrency=2).run()
    assert "Progress: 38 of 100 rows are done, 2 calls in flight. Pace: 2.0 rows a second" in caplog.text
    assert "About 31 s left." in caplog.text
    assert caplog.text.count("sent, answered") == 30
    assert "Failed row 100: AgentRejected: content_filter:" in caplog.text
    assert "100 rows: 99 succeeded, 0 skipped, 1 failed." in caplog.text


def test_a_sandbox_that_is_killed_is_no_rows_fault(table, monkeypatch):
    session_for, steps = Sandbox._session_for, itertools.count()

    def killed_once(self, execution):
        session = session_for(self, execution)
        if next(steps) == 6:
            os.kill(session.worker_pid, signal.SIGKILL)
        return session

    monkeypatch.setattr(Sandbox, "_session_for", killed_once)
    task = table(LABEL, agent := ask(delay=1), rows=tickets(4))
    with pytest.raises(TransientAgentError, match="was killed"):
        task.run()
    assert (task.run()["failed"], task.written(), len(agent.calls)) == (0, labels(4), 4)


def test_a_rows_timeout_leaves_out_its_wait_for_a_worker(table):
    script = "import asyncio\nasync with asyncio.timeout(2):\n    await ask('a')\n    await ask('b')\n{}"
    task = table(script, ask(delay=0.5), rows=tickets(3))
    task.machine.sandbox_delay = lambda: 5
    assert task.run()["succeeded"] == 3
