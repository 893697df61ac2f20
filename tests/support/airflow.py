"""
One real Airflow for all slow tests. It runs the Dags in tests/dags/ and example_dags/.

    def test_it(airflow):
        airflow.add_connection("mine", **server.connection(port))
        task = airflow.api.trigger("my_dag", {"any": "conf"}).task("review")
        assert task.wait("success")["try_number"] == 1
        assert task.xcom() == 42

``airflow.api`` is the user ``admin``, and ``airflow.client("viewer")`` may only read. Dag files are parsed once, at
the start. Tasks trust the certificates of ``airflow.authority``.
"""

import json
from pathlib import Path

import pytest
import trustme

from airflow_managed_agents.demo.local_airflow import LocalAirflow

ROOT = Path(__file__).parents[2]

PRELOAD = [
    "airflow_managed_agents.operators.agent_workflow",
    "airflow.providers.amazon.aws.hooks.base_aws",
    "airflow.providers.snowflake.hooks.snowflake",
]


class SharedAirflow(LocalAirflow):
    def __init__(self, bundle):
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(bundle)
        super().__init__(
            ROOT / "tests" / "dags",
            ROOT / "example_dags",
            users={"admin": "admin", "viewer": "viewer"},
            env={
                "REQUESTS_CA_BUNDLE": str(bundle),
                "SSL_CERT_FILE": str(bundle),
                "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0",
                # A task learns from a heartbeat that it was marked failed.
                "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "2",
            },
            preload=PRELOAD,
        )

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


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    with SharedAirflow(tmp_path_factory.mktemp("authority") / "ca.pem") as shared:
        yield shared


@pytest.hookimpl(tryfirst=True)  # Before `-m` and xdist read the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "airflow" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.xdist_group("airflow"))
