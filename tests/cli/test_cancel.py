"""``managed-agents cancel`` against a real API server."""

import asyncio
import json
import re
import shlex

import pytest

from airflow_managed_agents import Ledger
from airflow_managed_agents.cli import rest
from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.inspection.view import TaskState
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.cli.test_journal_commands import either_way, invoke, on, refusal, without_the_plugin  # noqa: F401
from tests.support import cortex
from tests.support.recorded import SlowAgent, copy_to_airflow, stored_in
from tests.support.tries import Task

SCRIPT = "import asyncio\nawait asyncio.gather(ask('slow'), ask('soon'), pay('slow', key='k'))"


class Unreachable(SlowAgent):
    def polling_arguments(self):
        return None


def deferred(airflow, script, *agents):
    """A task that was deferred and is now at rest, here and in Airflow."""
    local = Task(script, agents, deferrable=True, defer_after=0)
    assert isinstance(local.run(), ev.Deferred)
    return local, copy_to_airflow(airflow, {**local.store.values, "managed-agents/try-1/outset/0": {}})


def take_back(local, task):
    local.store.values = {key: entry["value"] for key, entry in stored_in(task).items()}
    local.clear()


def test_runs_are_cancelled_and_an_at_most_once_call_is_left_to_be_settled(airflow, either_way, tmp_path):  # noqa: F811
    ask, pay = SlowAgent("ask", replayable=True), SlowAgent("pay", at_most_once=True, ledger=Ledger(tmp_path.as_uri()))
    local, task = deferred(airflow, SCRIPT, ask, pay)
    ask.complete("soon")
    before, address = stored_in(task), {"url": airflow.url, "token": airflow.api.token}
    asked = refusal(on(task, "reset", input="n\n"))
    assert re.search(r"these runs: \w+ of ask, \w+ of ask, \w+ of pay\. 3 remote runs may still be going", asked)
    _, *command = shlex.split(re.search("To stop them: (.*)", asked)[1])

    asked = refusal(invoke(*command, input="n\n", **address))
    assert re.search(r"(?s)pay is reached through \S+\(tool_name='pay'.*unknown.*1 call here", asked)
    assert "may not edit" in refusal(on(task, "cancel", "-y", client=airflow.client("viewer")))
    assert (stored_in(task), ask.cancelled, pay.cancelled) == (before, [], [])

    said = invoke(*command, input="y\n", **address)
    fates = ["cancelled.", "left alone, since it has completed.", "cancelled."]
    assert (said.exit_code, re.findall(r"UTC\): (.*)", said.stdout)) == (0, fates)
    assert (ask.cancelled, pay.cancelled) == (["slow"], ["slow"])
    assert "is claimed by" in invoke("ledger", "show", tmp_path.as_uri(), "k").stdout

    (unknown,) = json.loads(on(task, "show", "--json").stdout)["unknown"]
    assert on(task, "settle", f"--call={unknown}", "--answer=paid").exit_code == 0
    take_back(local, task)
    ask._delay = 0
    local.defer_after = None
    assert local.run() == ["ask(slow)", "ask(soon)", "paid"]
    assert (ask.prompts, pay.prompts) == (["slow", "soon", "slow"], ["slow"])
    assert on(task, "reset", "--yes").exit_code == 0
    assert not stored_in(task)


def test_a_cancellation_is_stored_first_and_one_that_fails_can_be_repeated(airflow, monkeypatch):
    pay, other = SlowAgent("pay", at_most_once=True), Unreachable("other", replayable=True)
    local, task = deferred(airflow, "import asyncio\nawait asyncio.gather(pay('a'), other('b'))", pay, other)
    stored_by_then = []

    async def refuse(self, run_id):
        stored_by_then.append("managed-agents/settle/0" in await asyncio.to_thread(stored_in, task))
        raise TransientAgentError("503 \x1b[2J")

    with monkeypatch.context() as patch:
        patch.setattr(FakeAgent, "cancel", refuse)
        said = refusal(on(task, "cancel", "--yes"))
    assert re.search(r"Run \w+ of pay .*NOT cancelled.*503 \\x1b", said)
    assert re.search(r"Run \w+ of other .*NOT cancelled.*vendor's own tools", said)
    assert (stored_by_then, pay.cancelled) == ([True], [])

    assert "1 run could not be cancelled" in refusal(on(task, "cancel", "--yes"))
    assert (pay.cancelled, other.cancelled) == (["a"], [])
    other.complete("b")
    take_back(local, task)
    with pytest.raises(UnknownOutcome, match="its run was cancelled"):
        local.run()


def test_a_vendors_run_is_cancelled_where_its_connection_is(airflow, monkeypatch):
    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "no database")
    with cortex.served(monkeypatch) as server:
        server.gate.clear()
        _, task = deferred(airflow, "await ask('a')", server.toolset(replayable=True))
        before = stored_in(task)
        with monkeypatch.context() as patch:
            patch.delenv("AIRFLOW_CONN_SF")
            said = refusal(on(task, "cancel", "--yes"))
        assert re.search(r"(?s)snowflake_conn_id='sf'.*this machine needs .*'sf'.*does not exist", said)
        assert stored_in(task) == before
        assert "): cancelled." in on(task, "cancel", "--yes").stdout
        assert "ended with no answer" in on(task, "cancel", "--yes").stdout
        assert server.count("cancel") == 1


def test_nothing_is_cancelled_under_a_task_that_is_not_at_rest(airflow, monkeypatch):
    _, task = deferred(airflow, "await ask('a')", ask := SlowAgent("ask", replayable=True))
    before, poll = stored_in(task), FakeAgent.poll

    async def changed_meanwhile(self, run_id):
        key = f"{task.path}/state-store/managed-agents/latest"
        await asyncio.to_thread(airflow.api.call, "PUT", key, json={"value": run_id})
        return await poll(self, run_id)

    monkeypatch.setattr(FakeAgent, "poll", changed_meanwhile)
    assert "has changed" in refusal(on(task, "cancel", "--yes"))
    airflow.api.call("DELETE", f"{task.path}/state-store/managed-agents/latest")
    without_the_plugin(monkeypatch)
    assert "has changed" in refusal(on(task, "cancel", "--yes"))
    monkeypatch.setattr(rest.RemoteTask, "state", lambda self: TaskState("deferred", 1, 9))
    for verb in "cancel", "reset":
        assert "The task is deferred" in refusal(on(task, verb, "--yes"))
    assert not rest.holder(None, None, Task.key).at_rest
    assert (ask.cancelled, set(stored_in(task)) - set(before)) == ([], {"managed-agents/latest"})
