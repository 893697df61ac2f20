"""The run page's routes on a real API server: who may use them, and what they read and change."""

import json
import subprocess
import sys
from urllib.parse import quote

import httpx
import pytest

from airflow_managed_agents.inspection import view
from airflow_managed_agents.journal import format
from airflow_managed_agents.plugin import payload
from airflow_managed_agents.replay import events as ev
from tests.replay.story import began
from tests.support.recorded import copy_to_airflow, stopped_on_a_ticket, stored_in

FROM_THE_PAGE = {"X-Requested-With": "managed-agents"}
FOR_COMMANDS = ("/version", "/report", "/waiting", "/export", "/reset", "/cancel")


def route(task):
    return f"/managed-agents/api/dags/{task.run.dag_id}/runs/{quote(task.run.run_id, safe='')}/tasks/{task.task_id}"


def changes(task):
    """A valid body for each route that changes the journal."""
    data = task.run.api.send("GET", route(task)).json()
    version = {"version": data["version"]}
    call = data["unknown"][0]["call"]
    return {
        "settle": {**version, "call": call, "action": "resend"},
        "cancel": {**version, "calls": [call]},
        "reset": version,
    }


@pytest.fixture(scope="module")
def journal():
    return stopped_on_a_ticket(finding="odd \ud83d")[0].store.values


@pytest.fixture(scope="module")
def untouched(airflow, journal):
    task = copy_to_airflow(airflow, journal)
    yield task
    assert set(stored_in(task)) == set(journal)


def test_loading_the_plugin_imports_no_web_app_and_no_engine():
    code = "import sys, airflow_managed_agents.plugin.registration; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    ours = {name.removeprefix("airflow_managed_agents") for name in loaded if name.startswith("airflow_managed_agents")}
    assert ours == {"", ".provider_info", ".plugin", ".plugin.registration"}
    assert "fastapi" not in loaded


def test_no_login_gets_401_from_every_route(airflow, untouched):
    reads = [route(untouched) + path for path in ("/tries/1/calls/0", *FOR_COMMANDS)]
    for path in "/managed-agents/", "/managed-agents/static/main.js", *reads:
        assert httpx.get(airflow.url + path, trust_env=False).status_code == 401
        assert airflow.api.send("GET", path).status_code == 200
    url = airflow.url + route(untouched)
    assert httpx.get(url, trust_env=False).status_code == 401
    for verb, body in {**changes(untouched), "tries/1/search": {"text": "odd"}}.items():
        assert httpx.post(f"{url}/{verb}", json=body, headers=FROM_THE_PAGE, trust_env=False).status_code == 401


def test_a_user_without_the_dag_gets_403(prefixed, untouched):
    outsider = prefixed["outsider"]
    assert outsider.send("POST", route(untouched) + "/tries/1/search", json={"text": "odd"}).status_code == 403
    assert prefixed["admin"].send("GET", route(untouched)).status_code == 200
    assert outsider.send("GET", "/managed-agents/api/dags/run_page_mapped/runs/x/tasks/y").status_code == 404
    for path in "", "?dag_id=run_page_mapped", "/tries/1/calls/0", *FOR_COMMANDS:
        assert outsider.send("GET", route(untouched) + path).status_code == 403
    for verb, body in changes(untouched).items():
        assert outsider.send("POST", f"{route(untouched)}/{verb}", json=body, headers=FROM_THE_PAGE).status_code == 403


def test_a_viewer_reads_but_changes_nothing(airflow, untouched):
    viewer = airflow.client("viewer")
    assert viewer.send("GET", route(untouched)).json()["may"] == {"settle": False, "reset": False}
    for verb, body in changes(untouched).items():
        assert viewer.send("POST", f"{route(untouched)}/{verb}", json=body, headers=FROM_THE_PAGE).status_code == 403


@pytest.mark.parametrize(
    "headers", [{}, *({**FROM_THE_PAGE, "Sec-Fetch-Site": s} for s in ("cross-site", "same-site"))]
)
def test_a_request_that_is_not_the_pages_own_changes_nothing(airflow, untouched, headers):
    for verb, body in changes(untouched).items():
        assert airflow.api.send("POST", f"{route(untouched)}/{verb}", json=body, headers=headers).status_code == 403


def test_a_change_is_refused_if_the_page_is_out_of_date(airflow, untouched):
    for verb, body in changes(untouched).items():
        stale = {**body, "version": "older"}
        reply = airflow.api.send("POST", f"{route(untouched)}/{verb}", json=stale, headers=FROM_THE_PAGE)
        assert (reply.status_code, "has changed since" in reply.text) == (409, True)


def test_cancel_is_no_way_to_settle(airflow, untouched):
    body = changes(untouched)["settle"] | {"action": "cancel"}
    assert airflow.api.send("POST", f"{route(untouched)}/settle", json=body, headers=FROM_THE_PAGE).status_code == 422


def test_what_does_not_exist_is_404(airflow, untouched):
    here = route(untouched)
    for path in here + "x", here + "?map_index=3", here + "/tries/1/calls/-1", "/managed-agents/static/app.py":
        assert airflow.api.send("GET", path).status_code == 404


def test_settle_and_reset_are_audited_and_touch_only_the_journal(airflow, journal):
    others = {"cursor": 1, "MANAGED-AGENTS/mine": 2}
    task = copy_to_airflow(airflow, {**journal, **others})
    body = changes(task)["settle"]

    def poll():
        return airflow.api.send("GET", route(task), params={"unless_version": body["version"]})

    assert poll().status_code == 204
    airflow.api.send("POST", route(task) + "/settle", json=body, headers=FROM_THE_PAGE).raise_for_status()
    assert stored_in(task)["managed-agents/settle/0"]["expires_at"] is None
    assert poll().json()["unknown"] == []

    version = {"version": poll().json()["version"]}
    airflow.api.send("POST", route(task) + "/reset", json=version, headers=FROM_THE_PAGE).raise_for_status()
    assert set(stored_in(task)) == set(others)
    log = airflow.api.call("GET", "/eventLogs", params={"run_id": task.run.run_id, "task_id": "review"})["event_logs"]
    assert [(row["event"], row["owner"], json.loads(row["extra"]).get("call")) for row in log] == [
        ("managed_agents_settle", "admin", body["call"]),
        ("managed_agents_reset", "admin", None),
    ]


def test_a_running_try_lists_only_the_calls_that_changed():
    first, second = ({"call": f"{number}.0", "number": number, "tool": "ask"} for number in (1, 2))
    events = [began(), ev.CallStarted(**first), ev.CallStarted(**second), ev.CallAnswered(**first)]

    def listing(events, state, since):
        values = {"managed-agents/try-1/0": format.encode(events, durable=True)[0]}
        shown = payload.overview(view.read(values, view.TaskState(state, 1, 0)), None, since)["shown"]
        return shown["revision"], [(call["index"], call["state"]) for call in shown["calls"]]

    revision, calls = listing(events[:3], "running", 0)
    assert calls == [(0, "in_flight"), (1, "in_flight")]
    assert listing(events, "running", revision)[1] == [(0, "sent")]
    assert listing(events, "failed", revision)[1] == [(0, "sent"), (1, "in_flight")]
