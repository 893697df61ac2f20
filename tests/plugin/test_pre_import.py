"""A Dag file is parsed in a fork of Airflow's own Dag processor, which should have done the slow imports."""

import json
import os
import subprocess
import sys

import pytest

from airflow_managed_agents.plugin import registration

DAG_FILE = """
import json, sys
before = set(sys.modules)
from airflow.sdk import DAG, task
from airflow_managed_agents import AgentFunction, AgentWorkflowOperator, LLMWorkflowOperator, WorkflowTool
from airflow_managed_agents.toolsets import a2a, agentcore, cortex, foundry, vertex
task.agent_workflow, task.llm_workflow
with open({report!r}, "w") as file:
    json.dump({{"before": sorted(before), "now": sorted(set(sys.modules) - before)}}, file)
"""


def airflow(*arguments, env):
    subprocess.run([sys.executable, "-m", "airflow", *arguments], env=env, check=True, capture_output=True, timeout=200)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "dags").mkdir()
    (home / "dags" / "imports.py").write_text(DAG_FILE.format(report=str(home / "report.json")))
    airflow("db", "migrate", env={**os.environ, "AIRFLOW_HOME": str(home)})
    return home


def imports(home, *command, **settings):
    (home / "report.json").unlink(missing_ok=True)
    airflow(*command, env={**os.environ, "AIRFLOW_HOME": str(home), **settings})
    return json.loads((home / "report.json").read_text())


pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pre-import")]


def test_a_parse_imports_nothing_of_ours_and_the_processor_holds_no_sandbox_or_sdk(home):
    found = imports(home, "dag-processor", "--num-runs=1")
    assert [name for name in found["now"] if name.startswith(("airflow_managed_agents", "pydantic_ai"))] == []
    assert {"pydantic_monty", "botocore", "snowflake.connector", "azure.core", "a2a"} & {*found["before"]} == set()


def test_airflows_own_setting_turns_it_off(home):
    found = imports(home, "dag-processor", "--num-runs=1", AIRFLOW__DAG_PROCESSOR__PARSING_PRE_IMPORT_MODULES="False")
    assert "pydantic_ai" in found["now"]


def test_other_commands_do_not_pay_for_it(home):
    assert "pydantic_ai" in imports(home, "dags", "reserialize", AIRFLOW__CORE__LAZY_LOAD_PLUGINS="False")["now"]


def test_a_module_that_cannot_be_imported_is_warned_of(monkeypatch, caplog):
    monkeypatch.setattr(sys, "argv", ["airflow", "dag-processor"])
    monkeypatch.setattr(registration, "_FOR_DAG_FILES", ("missing", "text", "absent"))
    registration.ManagedAgentsPlugin.on_load()
    warned_of = [record.args[0] for record in caplog.records if record.name == registration.__name__]
    assert warned_of == ["missing", "absent"]
