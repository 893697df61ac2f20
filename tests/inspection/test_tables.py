"""What a person is shown of a table's journal, read whole or through a sieve. Forecasts meet the next try."""

import json
import re
from contextlib import suppress

import pytest

from airflow_managed_agents.exceptions import AgentRejected, ReplayError, TransientAgentError, UnknownOutcome
from airflow_managed_agents.inspection import settle, sieve, view
from airflow_managed_agents.inspection.account import Account, total
from airflow_managed_agents.inspection.export import export
from airflow_managed_agents.inspection.report import report
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.journal.format import SIZES
from airflow_managed_agents.journal.shelf import PLAIN
from airflow_managed_agents.plugin.follower import Follower
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.engine.cast import fails
from tests.engine.table_cast import LABEL, ask, tickets
from tests.plugin.test_follower import Filmed, follow
from tests.support.recorded import SlowAgent, seen
from tests.support.tries import KEY, Killed, TableTask

PAY = "{'paid': await pay(row['text'], key=row['id'])}"
ROWS = 40


@pytest.fixture
def table(tmp_path):
    def make(script, *agents, **options):
        return TableTask(script, list(agents), tmp_path, **{"rows": tickets(ROWS), "max_concurrency": 2, **options})

    return make


@pytest.fixture
def sifted(monkeypatch):
    """Reads as the API server does a table that is far past its limits."""
    monkeypatch.setattr(sieve, "_MOST_LISTED", 2)
    monkeypatch.setattr(sieve, "_EACH_TRY", 2)
    reader = Follower()

    def read(task, state="failed", values=None):
        airflows_word = view.TaskState(state, task.try_number, task.max_tries)
        return follow(reader, values or task.store.values, PLAIN, airflows_word)

    return read


@pytest.fixture(params=["whole", "sifted"])
def look(request):
    return seen if request.param == "whole" else request.getfixturevalue("sifted")


def payer(**options):
    return FakeAgent("pay", at_most_once=True, delay=1, **options)


def live(task):
    account = Account()
    for event in task.events:
        account.apply(event)
    return account


def shown(found, task):
    return "\n".join(report(found, KEY, Bodies(task.store.get), every=False))


def exported(found, task):
    return json.loads("".join(export(found, KEY, Bodies(task.store.get))))


def decide(task, found, call, action, answer=None):
    task.store.values |= settle.settlement(found, call, action, answer, by=None, at=task.machine.now())


def comes_true(task, found):
    """Run the next try, and compare it with the forecast."""
    said = re.search(r"replays (\d+) calls? and sends (\d+|none)", found.next_try.summary)
    if found.task.at_rest:
        task.clear()
    with suppress(TransientAgentError, UnknownOutcome):
        task.run(on_clear="resume")
    again = [start for start in task.of("call_started") if start.why != "new"]
    assert (str(len(task.of("call_replayed"))), str(len(again) or "none")) == said.groups()


def test_the_counts_are_the_logs_though_rows_are_only_counted(table, look):
    faults = {"t21": Fail.REJECTED, "t30": [Fail.OUTAGE, "ok"]}
    task = table(f"None if row['id'] == 25 else {LABEL}", ask(by_prompt=faults, tokens=(2, 3), delay=1))
    fails(task, TransientAgentError)
    accounts = [live(task)]
    task.run()
    accounts.append(live(task))
    data = exported(found := look(task, "success"), task)
    assert data["account"] == total(accounts).as_data()
    assert [data["totals"][name] for name in ("sent", "replayed", "saved_tokens")] == [38, 38, 37 * 5]
    assert data["tries"][1]["unlisted_calls"] == 37
    assert [one.table.counts.in_words() for one in found.tries] == [each.rows.in_words() for each in accounts]
    assert "Replayed whole: 38 rows with 37 calls" in shown(found, task)
    assert "Replay saved 38 calls" in shown(found, task)
    assert [(call["row"], call["state"]) for call in data["tries"][1]["calls"]] == [(22, "replayed"), (31, "sent")]


def test_a_failed_row_has_its_place_its_line_and_its_calls(table, look, tmp_path):
    (rows := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tickets(60)))
    task = table(f"label = {LABEL}\nassert row['id'] != 57, 'odd'\nlabel", ask(delay=1), rows=rows)
    task.run()
    (failed,) = exported(found := look(task, "success"), task)["tries"][0]["failed_rows"]
    assert (failed["row"], failed["line"], failed["calls"]) == (58, 2, [58])
    text = shown(found, task)
    assert re.search(r"Failed row 58 \(.*in.jsonl.*58\): .*odd\n +at script, line 2: assert.*\n +Calls: #58\n", text)
    assert re.search(r"\n +58 +58 +ask +sent", text)


def test_max_failures_counts_rows(table):
    task = table(LABEL, ask(Fail.REJECTED), max_failures=0.1)
    fails(task, AgentRejected)
    assert "More rows failed or caught a failure than the 4 that max_failures allows" in shown(seen(task), task)


@pytest.mark.parametrize(
    ("change", "state"), [("rows", "up_for_retry"), ("script", "failed"), ("not replayable", "up_for_retry")]
)
def test_the_forecast_is_what_the_next_try_does(table, look, state, change):
    faults = {"t21": Fail.REJECTED, "t30": Fail.OUTAGE}
    task = table(LABEL, FakeAgent("ask", by_prompt=faults, delay=1, replayable=change != "not replayable"))
    fails(task, TransientAgentError)
    if change == "rows":
        task.options["rows"] = tickets(ROWS + 3)[10:]
    elif change == "script":
        task.script = LABEL.replace("row['text']", "row['text'] + '!' * (row['id'] < 12)")
    fails(task, TransientAgentError)
    comes_true(task, look(task, state))


def test_a_killed_try_shows_what_was_in_flight(table, look):
    task = table(PAY, agent := payer())
    fails(task, Killed, kill_when=lambda: len(agent.calls) > 30)
    found = look(task, "up_for_retry")
    assert [row.row for row in found.unknown] == [31, 32]
    comes_true(task, found)
    assert [row.row for row in look(task).unknown] == [31, 32]


@pytest.mark.parametrize(("action", "failed"), [("answer", 0), ("fail", 1)])
def test_an_unknown_outcome_is_settled(table, look, action, failed):
    task = table(PAY, payer(by_prompt={"t33": [Fail.OUTAGE, "ok"]}))
    fails(task, UnknownOutcome)
    found = look(task)
    assert "of pay, in row 34" in shown(found, task)
    decide(task, found, found.unknown[0].call, action, "by hand")
    comes_true(task, look(task))
    found = look(task, "success")
    assert (found.unknown, found.tries[-1].table.counts.failed) == ([], failed)


def test_a_call_that_keeps_failing_is_given_up(table, look):
    task = table(LABEL, ask(by_prompt={"t33": Fail.OUTAGE}, delay=1))
    fails(task, TransientAgentError)
    decide(task, found := look(task), settle.unanswered(found), "fail")
    comes_true(task, look(task))
    assert [row["id"] for row in task.written("failure_path")] == [33]


def test_a_hold_is_released_though_its_row_was_left_out(table, look):
    task = table(PAY, payer())
    task.run()
    look(task, "success")
    task.options["rows"] = [row | {"id": 99} if row["id"] == 33 else row for row in tickets(ROWS)]
    fails(task, ReplayError)
    (hold,) = (found := look(task)).holds
    assert (hold.before.key, hold.now.key, found.next_try.action) == ("33", "99", "stop")
    decide(task, found, hold.before.call, "release")
    comes_true(task, look(task))
    assert len(task.written()) == ROWS


def test_a_late_side_effect_still_decides_what_a_clear_and_a_reset_do(table, sifted):
    task = table(f"{PAY} if row['id'] > 30 else {LABEL}", ask(delay=1), payer())
    task.run()
    found = sifted(task, "success")
    assert found.next_try.action == "resume"
    assert "at least 1 at-most-once call" in settle.what_reset_forgets(found)


def test_what_is_kept_does_not_grow_with_the_table(table, sifted):
    script = f"import asyncio\nawait asyncio.sleep(2)\nassert row['id'] % 4\n{LABEL}"
    kept = []
    for rows in 30, 90:
        task = table(script, ask(delay=1), rows=tickets(rows), max_failures=None)
        task.run()
        (one,) = (found := sifted(task, "success")).tries
        kept.append((len(one.calls), len(one.table.failed), len(found.history.sleeps.ended)))
    assert all(larger <= smaller + 2 for smaller, larger in zip(*kept, strict=True))
    assert "Not every call is listed" in shown(found, task)
    assert re.search(r"Only counted: \d+ more failed rows", shown(found, task))


def test_following_a_table_through_a_merge_counts_each_row_once(table, sifted):
    task = table(LABEL, ask(by_prompt={"t30": [Fail.OUTAGE, "ok"]}, delay=1), store=Filmed())
    task.sizes = SIZES._replace(parts_to_merge=2)
    for _ in range(2):
        with suppress(TransientAgentError):
            task.run()
        for values in task.store.frames:
            found, whole = sifted(task, "running", values), view.read(values, view.TaskState("running", 1, 9))
            assert [one.table and one.table.counts for one in found.tries] == [
                one.table and one.table.counts for one in whole.tries
            ]
        task.store.frames.clear()
    assert "managed-agents/try-2/copy/0" in values
    assert (found.totals, found.lacks_calls) == (whole.totals, True)


def test_a_deferred_tables_runs_are_all_listed_and_its_counts_stay_exact(look, tmp_path):
    ask, keys = SlowAgent("ask", replayable=True), "abcdef"
    rows = [{"id": key} for key in keys]
    task = TableTask("{'a': await ask(row['id'])}", [ask], tmp_path, rows=rows, deferrable=True)
    task.run()
    for left, ending in (6, keys[:4]), (2, keys[4:]):
        found = look(task, "deferred")
        waiting = [row.row for row in found.tries[0].calls if row.status == "waiting"]
        assert (found.tries[0].outcome, len(found.runs), sorted(waiting)) == ("deferred", left, [*range(7 - left, 7)])
        assert len(look(task, "failed").runs) == left
        for key in ending:
            ask.complete(key)
        task.wake()
    (one,) = (found := look(task, "success")).tries
    assert (one.deferrals.count, one.table.counts.succeeded, found.totals.sent, found.runs) == (2, 6, 6, [])
