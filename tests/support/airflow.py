"""
One real Airflow for all slow tests. It runs the Dags in tests/dags/ and example_dags/.

    def test_it(airflow):
        airflow.add_connection("mine", **server.connection(port))
        task = airflow.api.trigger("my_dag", {"any": "conf"}).task("review")
        assert task.wait("success")["try_number"] == 1
        assert task.xcom() == 42

``airflow.api`` is the user ``admin``, and ``airflow.client("viewer")`` may only read. Dag files are parsed once, at
the start. Tasks trust the certificates of ``airflow.authority``. ``azure_ai_agents_default`` leads to the
server ``airflow.foundry``.
"""

import json
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import trustme

from airflow_managed_agents._rig.airflow_client import _ENDED
from airflow_managed_agents._rig.local_airflow import PRELOAD, LocalAirflow, _held_port

ROOT = Path(__file__).parents[2]


class SharedAirflow(LocalAirflow):
    def __init__(self, authority, foundry, environment):
        self.authority, self.foundry = authority, foundry
        super().__init__(
            ROOT / "tests" / "dags",
            ROOT / "example_dags",
            users={"admin": "admin", "viewer": "viewer"},
            env={
                **environment,
                "SSL_CERT_FILE": environment["REQUESTS_CA_BUNDLE"],
                "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0",
                # A task learns from a heartbeat that it was marked failed.
                "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "2",
            },
            preload=(*PRELOAD, "tests.support.warm"),
        )

    def _start_api_servers(self):
        """
        Give tasks an API server of their own, since tests trigger and clear while tasks run.

        On SQLite, one server deadlocks for five seconds when a user's write meets a task's: Airflow writes its audit
        log on the event loop that the task's commit needs.
        """
        if "AIRFLOW__CORE__EXECUTION_API_SERVER_URL" in self.env:
            return super()._start_api_servers()
        url = urlsplit(self.url)
        with _held_port() as first, _held_port() as second:
            port = second if first == url.port else first  # The other server has not bound its port yet.
        task_url = f"http://{url.hostname}:{port}{url.path}/execution/"
        self.env["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"] = task_url
        self._spawn(["api-server", "--apps=execution", f"--port={port}"], name="task-server")
        self._spawn(["api-server", "--apps=core"])
        return [f"{self.url}/api/v2/version", f"{task_url}health"]

    def add_connection(self, conn_id, **fields):
        """Define or replace a connection. Takes what the ``add_connection`` fixture takes."""
        if isinstance(fields.get("extra"), dict):
            fields["extra"] = json.dumps(fields["extra"])
        self.api.send("DELETE", f"/api/v2/connections/{conn_id}")
        self.api.call("POST", "/connections", json={"connection_id": conn_id, **fields})
        return conn_id

    def add_variable(self, key, value):
        """Define or replace a variable."""
        self.api.send("DELETE", f"/api/v2/variables/{key}")
        self.api.call("POST", "/variables", json={"key": key, "value": value})


def clear(task):
    run = task.run
    # A clear that meets the scheduler ending the Dag run leaves the task unscheduled for good.
    siblings = run.api.call("GET", f"{run.path}/taskInstances")["task_instances"]
    if all(sibling["state"] in _ENDED for sibling in siblings):
        run.wait()
    which = [task.task_id, task.map_index] if task.map_index >= 0 else task.task_id
    body = {"dry_run": False, "only_failed": False, "dag_run_id": run.run_id, "task_ids": [which]}
    run.api.call("POST", f"/dags/{run.dag_id}/clearTaskInstances", json=body)


def mark(task, state):
    task.run.api.call("PATCH", task._indexed_path, json={"new_state": state})


def survivors(processes):
    """Those that still run. A killed orphan may stay a zombie for a while."""
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


@pytest.fixture(scope="session")
def airflow():
    from tests.support.foundry import FoundryServer  # Slow to import, and this module is part of every test run.

    # Azure's SDK finds its token service in the environment, so this one server must be there before Airflow is.
    authority, foundry = trustme.CA(), FoundryServer()
    with (
        foundry.serving(authority) as (connection, environment),
        SharedAirflow(authority, foundry, environment) as shared,
    ):
        shared.add_connection("azure_ai_agents_default", **connection)
        yield shared


@pytest.hookimpl(tryfirst=True)  # Before `-m` and xdist read the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "airflow" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("airflow"))
