"""``dag.test()``, where the task and its supervisor share one process and a channel that is not thread-safe."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trustme

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.loopback import serve
from tests.support.ledger import Ledger
from tests.support.stand_ins import AgentCoreServer, CortexServer

MAIN = """
from airflow.utils.db import initdb
from deferring_cases import dag
from durable_cases import DAGS

initdb()
run = DAGS["chains"].test(run_conf={"ask": "ask", "ticket": "ticket", "count": 30})
(ti,) = run.get_task_instances()
print("Outcome:", ti.state, ti.try_number)

(ti,) = dag.test(run_conf={"research": "research"}).get_task_instances()
print("Deferring:", ti.state, ti.try_number, ti.xcom_pull("work", map_indexes=0))
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_dag_test_retries_resumes_and_defers(add_connection, tmp_path):
    (dags := tmp_path / "dags").mkdir()
    for name in ("durable_cases.py", "deferring_cases.py"):
        shutil.copy(Path(__file__).parents[1] / "dags" / name, dags)
    agent, desk = Ledger(), Ledger()
    analyst, tickets = AgentCoreServer(agent), AgentCoreServer(desk)
    analyst.errors.append(GatewayError())
    researcher, authority = CortexServer(Ledger(hold=lambda prompt: not (dags / "deferred").exists())), trustme.CA()
    with (
        serve(analyst.app) as analyst_port,
        serve(tickets.app) as tickets_port,
        serve(researcher.app, authority=authority) as researcher_port,
        authority.cert_pem.tempfile() as bundle,
    ):
        add_connection("research", **researcher.connection(researcher_port))
        add_connection("ask", **analyst.connection(analyst_port))
        add_connection("ticket", **tickets.connection(tickets_port))
        env = os.environ | {"AIRFLOW_HOME": str(tmp_path), "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0"}
        env["REQUESTS_CA_BUNDLE"] = bundle
        done = subprocess.run([sys.executable, "-c", MAIN], cwd=dags, env=env, capture_output=True, text=True)

    assert (done.returncode, "Outcome: success 2" in done.stdout) == (0, True), done.stdout[-5000:] + done.stderr
    assert analyst.requests == 31
    assert sorted(desk.paid.elements()) == sorted(agent.latest(f"q{n}" for n in range(30)))
    assert "Deferring: success 1 <tides #1>" in done.stdout, done.stdout[-5000:]
    assert ("Waking the task: 1 of 1 run ended." in done.stdout + done.stderr, researcher.run_requests) == (True, 1)
