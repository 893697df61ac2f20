"""One real run with encryption_keys set: what Airflow keeps of it, its usage, and what a callback is told."""

import json
import sqlite3
from contextlib import closing

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.airflow_client import wait_until
from tests.airflow.scene import log

MARKER = "hushhush"
USAGE = "managed_agents_usage"


def test_airflow_keeps_the_usage_and_none_of_the_data(scene):
    (_, asked), (tickets, _), (checks, _) = map(scene.agentcore, ("ask", "ticket", "check"))
    tickets.errors.append(GatewayError(message=f"cannot file {MARKER}"))
    checks.errors.append(GatewayError(message=f"cannot check {MARKER}"))
    work = scene.start("private")
    checked = work.run.task("checked", 0)
    work.wait("failed")
    assert checked.wait("success")["try_number"] == 2
    assert list(asked.paid) == [MARKER]

    told = wait_until(lambda: _xcom(work, "told"), "the callback to run")
    assert told[:3] == ["ticket", True, True]
    assert f"{told[3]} --resend" in log(work)
    tools = work.xcom(USAGE)["tools"]
    assert (tools["ask"]["answered"], tools["ticket"]["sent"], tools["ticket"]["failed"]) == (1, tickets.requests, 1)
    usage = checked.xcom(USAGE)
    assert (checked.xcom(), usage["total"]["sent"], usage["total"]["answered"]) == (2, checks.requests, 2)
    events = scene.airflow.api.call("GET", "/assets/events", params={"source_run_id": work.run.run_id})
    assert [event["extra"] for event in events["asset_events"]] == [{USAGE: usage}]

    assert list(work.get()["rendered_fields"]) == list(checked.get()["rendered_fields"]) == ["withheld"]
    assert MARKER not in json.dumps([work.records(1), checked.records(1), checked.records(2)])
    with closing(sqlite3.connect(f"file:{scene.airflow.home / 'airflow.db'}?mode=ro", uri=True)) as database:
        copy = sqlite3.connect(":memory:")
        database.backup(copy)
    with closing(copy):
        assert MARKER.encode() not in copy.serialize()


def _xcom(task, key):
    return task.run.api.send("GET", f"/api/v2{task.path}/xcomEntries/{key}").json().get("value")
