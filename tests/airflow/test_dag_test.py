"""``dag.test()``, where the task and its supervisor share one process and a channel that is not thread-safe."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.loopback import serve
from tests.support.ledger import Ledger
from tests.support.stand_ins import AgentCoreServer

MAIN = """
from airflow.utils.db import initdb
from durable_cases import DAGS

initdb()
run = DAGS["chains"].test(run_conf={"ask": "ask", "ticket": "ticket", "count": 30})
(ti,) = run.get_task_instances()
print("Outcome:", ti.state, ti.try_number)
"""


@pytest.mark.slow
def test_dag_test_retries_and_resumes(add_connection, tmp_path):
    (dags := tmp_path / "dags").mkdir()
    shutil.copy(Path(__file__).parents[1] / "dags" / "durable_cases.py", dags)
    agent, desk = Ledger(), Ledger()
    analyst, tickets = AgentCoreServer(agent), AgentCoreServer(desk)
    analyst.errors.append(GatewayError())
    with serve(analyst.app) as analyst_port, serve(tickets.app) as tickets_port:
        add_connection("ask", **analyst.connection(analyst_port))
        add_connection("ticket", **tickets.connection(tickets_port))
        env = os.environ | {"AIRFLOW_HOME": str(tmp_path), "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0"}
        done = subprocess.run([sys.executable, "-c", MAIN], cwd=dags, env=env, capture_output=True, text=True)

    assert (done.returncode, "Outcome: success 2" in done.stdout) == (0, True), done.stdout[-5000:] + done.stderr
    assert analyst.requests == 31
    assert sorted(desk.paid.elements()) == sorted(agent.latest(f"q{n}" for n in range(30)))
