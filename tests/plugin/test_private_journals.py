"""The page and the commands, on journals that are encrypted and in object storage. Only ``prefixed`` can read them."""

import json
import secrets
from pathlib import Path

import pytest
from playwright.sync_api import expect

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.journal.settings import shelf_for
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.testing.fake_agent import FakeAgent
from tests.cli.test_journal_commands import invoke, on, refusal, without_the_plugin
from tests.plugin.browsing import alone, rows
from tests.support.airflow import clear
from tests.support.recorded import ThreadedTask, copy_to_airflow, stored_in
from tests.support.stand_ins import AgentCoreServer

#: It does not compress, so a write that holds it goes to an object.
NOISE = secrets.token_hex(2000)
PATH = "AIRFLOW__MANAGED_AGENTS__JOURNAL_PATH"


def files_in(private):
    return set(Path(private[PATH].removeprefix("file://")).glob("*/*/*"))


def test_a_private_journal_is_listed_shown_settled_and_reset(airflow, prefixed, prefixed_folder, private, monkeypatch):
    async def echo(prompt):
        return f"{prompt[:4]} {NOISE}"

    admin, others = prefixed["admin"], files_in(private)
    analyst = AgentCoreServer(echo)
    tickets = AgentCoreServer(echo, refuse=lambda prompt: GatewayError(502, "Bad") if "lost" in prompt else None)
    with serve(analyst.app) as analyst_port, serve(tickets.app) as tickets_port:
        airflow.add_connection("run_page_ask_analyst", **analyst.connection(analyst_port))
        airflow.add_connection("run_page_open_ticket", **tickets.connection(tickets_port))
        run = airflow.api.trigger("run_page_private", private)
        assert run.wait() == "failed"
        task = run.task("each", 1)

        def of_the_run(*options, client=admin):
            which = ["--dag=run_page_private", f"--run={run.run_id}"]
            return invoke("show", *which, *options, url=client.url, token=client.token)

        def command(*arguments, client=admin):
            return on(task, *arguments, "--map-index=1", client=client)

        (waiting,) = json.loads(of_the_run("--json").stdout)["waiting"]
        call = f"--call={waiting['unknown'][0]}"
        assert f"--task=each --map-index=1 {call} --resend" in of_the_run().stdout
        assert json.loads(command("show", "--json").stdout)["tries"][0]["calls"][0]["answer"] == f"lost {NOISE}"

        def refusals():
            said = [command("show", client=airflow.api), command("settle", call, "--resend", client=airflow.api)]
            return "".join(map(refusal, [*said, of_the_run(client=airflow.api)]))

        assert (said := refusals()).count("encryption_keys is not set") == 3
        with monkeypatch.context() as patch:
            without_the_plugin(patch)
            assert (said := said + refusals()).count("Install this release") == 3
            assert "cannot be deleted from here" in refusal(command("reset", "--yes"))
        assert ("damage" in said.lower(), "reset" in said) == (False, False)

        answer = f"T-1 {NOISE}"
        assert "Clear the task" in command("settle", call, "--answer", answer).stdout
        assert stored_in(task)["managed-agents/settle/0"]["value"].keys() >= {"encrypted", "object", "kept"}
        assert "Nothing waits" in of_the_run().stdout
        clear(task)
        task.wait("success", try_number=2)
    assert (task.xcom(), analyst.requests, tickets.requests) == (answer, 2, 2)

    before = files_in(private) - others
    assert command("reset", "--yes").exit_code == 0
    assert (stored_in(task), set() < files_in(private) - others < before) == ({}, True)
    assert "nothing to reset" in command("reset", "--yes").stdout
    assert NOISE in on(run.task("each"), "show", "--map-index=0", "--json", client=admin).stdout
    for key in stored_in(run.task("each", 0)):  # As when they expire.
        airflow.api.call("DELETE", f"{task.path}/state-store/{key}", params={"map_index": 0})
    assert "deletes its objects" in on(task, "reset", "--map-index=0", "--yes", client=admin).stdout
    assert files_in(private) == others

    audit = json.dumps(airflow.api.call("GET", "/eventLogs", params={"run_id": run.run_id, "limit": 100}))
    printed = (prefixed_folder / "out").read_text()
    assert ("managed_agents_settle" in audit, "/settle" in printed) == (True, True)
    assert NOISE[:20] not in audit + printed


@pytest.fixture
def large(airflow, private, monkeypatch):
    """A task instance of more calls than the server keeps texts for, or searches at once."""
    task = copy_to_airflow(airflow, {})
    ask = FakeAgent("ask", lambda prompt: f"{'x' * 1000} about {prompt[-10:]}!", replayable=True)
    script = "import asyncio\nawait asyncio.gather(*[ask(f'{opening} claim {n:04}') for n in range(5100)])\n0"
    local = ThreadedTask(script, [ask], max_calls=6000)
    for name, value in private.items():
        monkeypatch.setenv(name, value)
    local.shelf = shelf_for(TaskInstanceKey(task.run.dag_id, task.run.run_id, task.task_id))
    local.run({"opening": "Read this with care. " * 10})
    for key, value in local.store.values.items():
        airflow.api.call("PUT", f"{task.path}/state-store/{key}", json={"value": value})
    return task


def test_the_page_reads_texts_when_they_are_asked_for(airflow, prefixed, large, tab):
    page = alone(tab(prefixed["admin"]), large, prefixed["admin"].url)
    expect(rows(page).first).to_contain_text("claim 0000")
    page.get_by_label("Search calls").fill("99!")
    expect(page.locator("#count")).to_have_text("51 of 5,100 calls")
    page.get_by_label("Search calls").fill("ABOUT claim 5099")
    expect(rows(page)).to_have_count(1)
    expect(rows(page)).to_contain_text(["claim 5099"])
    rows(page).click()
    expect(page.locator("#details")).to_contain_text("x about claim 5099!")

    keyless = alone(tab(airflow.api), large)
    expect(keyless.locator("#empty")).to_contain_text("encryption_keys is not set")
    expect(keyless.locator("#record")).to_be_hidden()
