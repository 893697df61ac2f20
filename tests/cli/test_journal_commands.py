"""show, settle and reset against a real API server."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner
from pydantic_ai.toolsets import FunctionToolset
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.cli import main, rest, served
from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.inspection.view import TaskState
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.support.airflow import clear
from tests.support.recorded import copy_to_airflow, paced_until_killed, stopped_on_a_ticket, stored_in, with_bad_rows
from tests.support.stand_ins import AgentCoreServer
from tests.support.tries import Task

SOME_TASK = ["--dag=d", "--run=r", "--task=t"]


def invoke(*arguments, url=None, token=None, **options):
    env = {"MANAGED_AGENTS_URL": url, "MANAGED_AGENTS_TOKEN": token}
    return CliRunner().invoke(main, arguments, env=env, catch_exceptions=False, color=True, **options)


def on(task, verb, *arguments, client=None, **options):
    client = client or task.run.api
    which = [f"--dag={task.run.dag_id}", f"--run={task.run.run_id}", f"--task={task.task_id}"]
    return invoke(verb, *which, *arguments, **{"url": client.url, "token": client.token, **options})


def refusal(result):
    assert result.exit_code != 0, result.output
    return result.output


def unknown_call(task):
    return f"--call={json.loads(on(task, 'show', '--json').stdout)['unknown'][0]}"


def without_the_plugin(monkeypatch):
    """Airflow answers for a path that nothing is mounted at as it would for the plugin's."""
    monkeypatch.setattr(served, "_ROUTES", "/not-installed/api")


@pytest.fixture(params=["plugin", "no plugin"])
def either_way(request, monkeypatch):
    if request.param == "no plugin":
        without_the_plugin(monkeypatch)


@pytest.fixture
def stopped(airflow):
    local, tickets = stopped_on_a_ticket()
    return copy_to_airflow(airflow, {**local.store.values, "cursor": 1}), local, tickets


@pytest.fixture(scope="module")
def untouched(airflow):
    """Its agents write terminal codes and forged lines."""
    hostile = "\x1b[2J\x9b1m\r\n  If it happened:  rm -rf \u202e\ud83d"
    tickets = FakeAgent("open_ticket", [TransientAgentError(hostile)], at_most_once=True)
    local = Task('await open_ticket(await ask("a"))', [FakeAgent("ask", hostile, replayable=True), tickets])
    with pytest.raises(UnknownOutcome):
        local.run()
    task = copy_to_airflow(airflow, local.store.values, run_id="cli+run:2~0.1")
    yield task
    assert set(stored_in(task)) == set(local.store.values)


def test_help_lists_every_command_and_imports_none():
    code = "import sys; from airflow_managed_agents.cli import main; main(['--help'], standalone_mode=False); "
    code += "assert not {'airflow', 'httpx'} & set(sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    commands = ["demo", "check", "show", "settle", "cancel", "reset", "ledger"]
    assert re.findall(r"^  (\w+) ", output, re.MULTILINE) == commands


def test_the_command_that_show_prints_settles_the_call(stopped, either_way):
    task, local, tickets = stopped
    shown = on(task, "show").stdout
    assert "line 2: ticket = await open_ticket(finding)" in shown
    assert re.search(r"2 +open_ticket +unknown .*503", shown)
    _, *printed = shlex.split(re.search("If it happened: (.*)", shown)[1])
    address = {"url": task.run.api.url, "token": task.run.api.token}
    assert "placeholder" in refusal(invoke(*printed, **address))
    assert "Clear the task" in invoke(*printed[:-1], "T-1 $é", **address).stdout
    assert "already settled by admin" in refusal(invoke(*printed[:-1], "T-9", **address))

    stored = stored_in(task)
    assert stored["managed-agents/settle/0"]["expires_at"] is None
    local.store.values = {key: entry["value"] for key, entry in stored.items()}
    assert (local.run(), len(tickets.prompts)) == ("T-1 $é", 1)


def test_a_bad_row_and_an_unknown_call_are_given_up_and_the_task_goes_green_paying_nothing_twice(airflow):
    async def echo(prompt):
        return prompt.upper()

    analyst = AgentCoreServer(echo, refuse=lambda prompt: GatewayError() if prompt == "choking" else None)
    tickets = AgentCoreServer(echo, refuse=lambda prompt: GatewayError(502, "Bad") if prompt == "LOST" else None)
    with serve(analyst.app) as analyst_port, serve(tickets.app) as tickets_port:
        airflow.add_connection("run_page_ask_analyst", **analyst.connection(analyst_port))
        airflow.add_connection("run_page_open_ticket", **tickets.connection(tickets_port))
        task = airflow.api.trigger("run_page_rows").task("review")
        task.wait("failed")
        before = json.loads(on(task, "show", "--json").stdout)
        calls = [f"--call={call}" for call in before["unanswered"] + before["unknown"]]
        assert sorted(re.findall(r"(--call=\S+) --fail", on(task, "show").stdout)) == sorted(calls)
        assert "Leave out 1 of the 3 calls" in refusal(on(task, "settle", *calls, "--call=nope", "--fail"))
        said = on(task, "settle", *calls, "--fail").stdout
        assert re.search(r"(?s)2 calls are given up.*AgentFailed.*must catch.*Clear the task.*sends none again", said)
        assert on(task, "show").stdout.count(" given up ") == 2
        clear(task)
        task.wait("success", try_number=2)
    assert task.xcom() == ["GOOD", "gave_up", "gave_up", "FINE"]
    assert (analyst.requests, tickets.requests, sorted(tickets.prompts)) == (4, 3, ["FINE", "GOOD"])
    assert len(json.loads(on(task, "show", "--json").stdout)["given_up"]) == 2


def test_show_tells_resends_and_probes_from_the_scripts_calls(airflow):
    task = copy_to_airflow(airflow, with_bad_rows(["a", "bad"], call_retries=1, give_up_after=3)[0].store.values)
    shown = on(task, "show").stdout
    assert re.search(r"2 +ask +failed .*after 1 failed send; 2 failures towards give_up_after; .*503", shown)
    assert re.search(r"3 +ask +probe .*not the script's call, answered", shown)
    (one,) = json.loads(on(task, "show", "--json").stdout)["tries"]
    assert ([len(call["earlier_sends"]) for call in one["calls"]], len(one["probes"])) == ([0, 1], 2)


def test_show_gives_the_pace_of_a_running_try(airflow, monkeypatch):
    task = copy_to_airflow(airflow, paced_until_killed().store.values)
    without_the_plugin(monkeypatch)
    monkeypatch.setattr(rest.RemoteTask, "state", lambda self: TaskState("running", 1, 9))
    assert re.search(r"Pace: .* of requests refused. About .* left", on(task, "show").stdout)


def test_a_settlement_that_another_overwrote_is_not_reported_as_done(stopped, monkeypatch):
    without_the_plugin(monkeypatch)
    keep = rest.RemoteTask.keep
    monkeypatch.setattr(rest.RemoteTask, "keep", lambda self, key, value: keep(self, key, {**value, "data": "theirs"}))
    assert "this was lost" in refusal(on(stopped[0], "settle", unknown_call(stopped[0]), "--resend"))


def test_reset_asks_first_and_leaves_other_keys(stopped, monkeypatch, either_way):
    task, before = stopped[0], stored_in(stopped[0])
    monkeypatch.setattr(rest, "_PAGE", 2)
    for typed in "n\n", "":
        assert "1 at-most-once call," in refusal(on(task, "reset", input=typed))
    assert stored_in(task) == before
    assert on(task, "reset", input="y\n").exit_code == 0
    assert list(stored_in(task)) == ["cursor"]
    assert "nothing to reset" in on(task, "reset", "--yes").stdout
    assert "Nothing is recorded" in on(task, "show").stdout


def test_a_task_that_is_about_to_run_is_left_alone(airflow, stopped, either_way):
    task = stopped[0]
    before, call = stored_in(task), unknown_call(task)
    airflow.api.call("PATCH", "/dags/run_page_blank", json={"is_paused": True})
    try:
        clear(task)
        assert "about to run" in refusal(on(task, "settle", call, "--resend"))
        assert "about to run" in refusal(on(task, "reset", "--yes"))
    finally:
        airflow.api.call("PATCH", "/dags/run_page_blank", json={"is_paused": False})
    assert stored_in(task) == before


def test_an_agent_cannot_drive_the_terminal(untouched, either_way):
    for options in [], ["--all"], ["--json"]:
        output = on(untouched, "show", *options).stdout
        assert "rm -rf" in output
        assert output.replace("\n", "").isprintable()
        assert not re.search(r"^\s*If it happened: +rm", output, re.MULTILINE)


def test_show_prints_the_same_with_and_without_the_plugin(untouched, monkeypatch):
    def printed():
        run = ["show", "--dag=run_page_blank", f"--run={untouched.run.run_id}", "--json"]
        of_the_run = invoke(*run, url=untouched.run.api.url, token=untouched.run.api.token).stdout
        return [*(on(untouched, "show", *options).stdout for options in ([], ["--all"], ["--json"])), of_the_run]

    with_it = printed()
    without_the_plugin(monkeypatch)
    assert (printed(), all(with_it)) == (with_it, True)


def test_json_is_strict_and_has_every_call(airflow):
    def measure(n: int) -> float:
        return float("nan")

    local = Task("for n in range(60):\n    await measure(n=n)", [FunctionToolset([measure])])
    local.run()
    task = copy_to_airflow(airflow, local.store.values)
    data = json.loads(on(task, "show", "--json").stdout, parse_constant=pytest.fail)
    assert [call["answer"] for call in data["tries"][0]["calls"]] == ["nan"] * 60
    assert "--all lists the other 60 calls" in on(task, "show").stdout
    assert on(task, "show", "--all").stdout.count("measure") == 61


def test_a_mapped_task_needs_its_index(airflow):
    run = airflow.api.trigger("run_page_mapped")
    assert run.wait() == "success"
    task = run.task("each")
    assert "--map-index" in refusal(on(task, "show"))
    assert '"south"' in on(task, "show", "--map-index=1", "--json").stdout
    assert on(task, "reset", "--map-index=0", "--yes").exit_code == 0
    assert [bool(stored_in(run.task("each", index))) for index in (0, 1)] == [False, True]


def test_airflows_refusals_name_the_fix(airflow, untouched, either_way):
    viewer = airflow.client("viewer")
    assert on(untouched, "show", client=viewer).exit_code == 0
    assert "may not edit" in refusal(on(untouched, "settle", unknown_call(untouched), "--resend", client=viewer))
    assert "may not delete" in refusal(on(untouched, "reset", "--yes", client=viewer))
    assert "did not accept the token" in refusal(on(untouched, "show", token="dummy"))
    for wrong in "--task=nope", "--task=..", "--run=a?b#c", "--dag=nope", "--map-index=4":
        assert "Airflow has no task" in refusal(on(untouched, "show", wrong))
    for wrong in ("--dag=run_page_blank", "--run=nope"), ("--dag=nope", "--run=nope"):
        assert "Airflow has no run" in refusal(invoke("show", *wrong, url=airflow.url, token=airflow.api.token))
    assert "does not answer as Airflow" in refusal(on(untouched, "show", url=f"{airflow.url}/wrong"))


def test_the_address_falls_back_to_airflows_own_setting(airflow, untouched):
    command = [sys.executable, "-c", "from airflow_managed_agents.cli import main; main()", "show", "--json"]
    command += ["--dag=run_page_blank", f"--run={untouched.run.run_id}", "--task=review"]
    env = {**os.environ, "AIRFLOW__API__BASE_URL": airflow.url + "/", "AIRFLOW_CLI_TOKEN": airflow.api.token}
    assert json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)["unknown"]


def test_a_custom_backend_is_named(airflow, either_way):
    task = copy_to_airflow(airflow, {"managed-agents/try-1/0": {"__airflow_state_ref__": "s3://bucket/1"}})
    assert "state_store_backend" in refusal(on(task, "show"))
    assert "state_store_backend" in refusal(on(task, "settle", "--call=a.0", "--resend"))
    assert "leaves its values" in on(task, "reset", "--yes").stdout


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (JSONResponse({"detail": "Token Expired"}, 401), "(401: Token Expired). Get a new one"),
        (JSONResponse({"detail": "\x1b[2Jbusy"}, 503), r"answered 503: \x1b[2Jbusy"),
        (HTMLResponse("<h1>Sign in</h1>"), "does not answer as Airflow"),
        (RedirectResponse("/login"), "redirects to /login"),
    ],
)
def test_other_replies_are_explained(response, said):
    with serve(response) as port:
        assert said in refusal(invoke("show", *SOME_TASK, url=f"http://127.0.0.1:{port}", token="dummy"))


def test_json_that_the_server_cuts_short_is_a_failure():
    with serve(JSONResponse({"journal_version": "1"})) as port:
        assert "cut short" in refusal(invoke("show", *SOME_TASK, "--json", url=f"http://127.0.0.1:{port}", token="x"))


@pytest.fixture
def nobody():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{holder.getsockname()[1]}"


@pytest.mark.parametrize(
    ("arguments", "given", "said"),
    [
        (["show"], {}, "Cannot reach Airflow at"),
        (["show"], {"token": None}, "MANAGED_AGENTS_TOKEN"),
        (["show"], {"token": "a\nb"}, "Copy it again"),
        (["show"], {"url": "airflow:8080"}, "must be a URL"),
        (["show"], {"url": None}, "base_url is not set"),
        (["settle", "--call=a.0"], {}, "exactly one of"),
        (["settle", "--call=a.0", "--resend", "--answer="], {}, "exactly one of"),
        (["settle", "--call=a.0", "--resend", "--fail"], {}, "exactly one of"),
        (["settle", "--call=a.0", "--call=b.0", "--answer=x"], {}, "belongs to one call"),
        (["settle", "--call=a.0", "--answer-json={"], {}, "not valid JSON"),
    ],
)
def test_bad_input_is_explained(nobody, arguments, given, said):
    assert said in refusal(invoke(*arguments, *SOME_TASK, **{"url": nobody, "token": "dummy", **given}))
