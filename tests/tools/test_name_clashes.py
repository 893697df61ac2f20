"""Following the advice for two tools of one name works."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from airflow.providers.common.ai.toolsets.sql import SQLToolset
from pydantic_ai import FunctionToolset

from airflow_managed_agents import AgentWorkflowOperator, Workflow, WorkflowTool
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.workflow.errors import WorkflowError


@pytest.fixture(autouse=True)
def databases(tmp_path, add_connection):
    for name in ("sales", "stock"):
        with closing(sqlite3.connect(path := tmp_path / f"{name}.db")) as database:
            database.execute(f"CREATE TABLE t AS SELECT '{name}' AS origin")
        add_connection(name, conn_type="sqlite", host=str(path))


def advice(*toolsets):
    with pytest.raises(WorkflowError, match="Two tools are named") as raised:
        Workflow("1", toolsets=toolsets).run_sync()
    return str(raised.value)


def test_two_sql_toolsets():
    said = advice(SQLToolset("sales"), SQLToolset("stock"))
    assert re.search("sql-sales.*sql-stock", said)
    assert "WorkflowTool" not in said
    prefix, example = re.search(r'\.prefixed\("(\w+)"\).* (\w+_list_tables)', said).groups()
    assert example == f"{prefix}_list_tables"

    task = AgentWorkflowOperator(
        task_id="t",
        toolsets=[SQLToolset("sales"), SQLToolset("{{ params.db }}").prefixed(prefix)],
        script=f"[await query('SELECT * FROM t'), await {prefix}_query('SELECT * FROM t')]",
    )
    task.render_template_fields({"params": {"db": "stock"}})
    assert [json.loads(answer)["rows"] for answer in task.execute({})] == [[["sales"]], [["stock"]]]


def query(text: str) -> str:
    return "mine"


@pytest.mark.parametrize("single", [FakeAgent("query", "mine"), FunctionToolset([query])], ids=["agent", "function"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_entry_with_one_tool_is_the_one_to_rename(single, order):
    said = advice(*[single, SQLToolset("sales")][::order])
    assert re.search(rf"Rename (that of )?{type(single).__name__}.* with WorkflowTool\(\.\.\., name=\)", said)
    toolsets = [WorkflowTool(single, name="mine"), SQLToolset("sales")][::order]
    assert Workflow("await mine('a')", toolsets=toolsets).run_sync() == "mine"
