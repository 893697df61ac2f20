"""The operator without a scheduler: parsing, rendering, and which errors skip retries."""

import itertools
import subprocess
import sys

import pytest
from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_managed_agents import AgentFailed, AgentRejected, AgentWorkflowOperator
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.threads import Stopped
from airflow_managed_agents.workflow.errors import ScriptError, WorkflowError


def operator(script="await ask('a')", answer=None, **options):
    return AgentWorkflowOperator(task_id="t", script=script, **{"toolsets": [FakeAgent("ask", answer)], **options})


@pytest.mark.parametrize(
    ("error", "retried"),
    [
        (ConnectionError(), True),
        (AgentFailed("crashed: x"), True),
        (AgentRejected("no"), False),
        (ManagedAgentInvocationError("403"), False),
    ],
)
def test_a_retry_only_when_a_retry_can_help(error, retried):
    with pytest.raises(type(error) if retried else AirflowFailException):
        operator(answer=error).execute({})
    assert not isinstance(error, AirflowFailException)


def test_inputs_are_rendered_and_the_script_is_not():
    task = operator("[day, '{{ ds }}']", inputs={"day": "{{ ds }}"})
    task.render_template_fields({"ds": "today"})
    assert task.execute({}) == ["today", "{{ ds }}"]


def test_syntax_is_checked_at_parse_mapped_or_not():
    with DAG("d"):
        with pytest.raises(ScriptError, match="SyntaxError"):
            operator("1 +")
        with pytest.raises(ScriptError, match="SyntaxError"):
            AgentWorkflowOperator.partial(task_id="m", script="1 +", toolsets=[])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"script": None}, "either script or script_file"),
        ({"script_file": "a.py"}, "not both"),
        ({"on_clear": "never"}, "on_clear"),
        ({"durable": "False"}, "durable must be"),
        ({"toolsets": [FakeAgent("a", at_most_once=True)]}, "durable=True"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        operator(**options)


def test_script_file_is_relative_to_the_dag_file(tmp_path):
    (tmp_path / "s.py").write_text("6 * 7")
    dag = DAG("d")
    dag.fileloc = str(tmp_path / "dag.py")
    assert operator(None, script_file="s.py", dag=dag).execute({}) == 42


def test_an_inline_scripts_error_names_the_dag_files_line():
    with DAG("d"):
        task = operator("""
            count = 0
            17 / count
        """)
    line = sys._getframe().f_lineno - 2
    with pytest.raises(ScriptError, match=rf"test_agent_workflow.py, line {line} \(line 3 of the script\)"):
        task.execute({})


def test_a_kill_that_comes_first_still_stops_the_task():
    task = operator()
    task.on_kill()
    with pytest.raises(Stopped):
        task.execute({})
    assert task.toolsets[0].prompts == []


class TaskInstance:
    dag_id, run_id, task_id, map_index, try_number, max_tries = "d", "r", "t", -1, 1, 0


class Accessor(MemoryStore):
    def set(self, key, value, *, retention):
        super().set(key, value, keep=retention is not None)


def test_settings_that_undermine_at_most_once(monkeypatch):
    events = []
    task = operator(toolsets=[FakeAgent("ask", at_most_once=True)], durable=True, on_event=events.append)
    monkeypatch.setenv("AIRFLOW__STATE_STORE__CLEAR_ON_SUCCESS", "True")
    task.execute({"ti": TaskInstance, "task_state_store": Accessor()})
    assert any("clear_on_success is on" in event.text for event in events if event.kind == "notice")
    monkeypatch.setenv("AIRFLOW__STATE_STORE__BACKEND", "acme.Backend")
    events.clear()
    task.execute({"ti": TaskInstance, "task_state_store": Accessor()})
    before_any_call = itertools.takewhile(lambda event: event.kind != "call_queued", events)
    assert any("Agent calls tab" in event.text for event in before_any_call if event.kind == "notice")
    monkeypatch.setenv("AIRFLOW__WORKERS__STATE_STORE_BACKEND", "acme.Backend")
    with pytest.raises(WorkflowError, match="state_store_backend"):
        task.execute({"ti": TaskInstance, "task_state_store": Accessor()})


@pytest.mark.slow
def test_parsing_a_dag_loads_no_sandbox_and_no_vendor_sdk():
    program = """
import sys
import airflow_managed_agents
assert "airflow" not in sys.modules
from airflow_managed_agents.toolsets import a2a, agentcore, cortex, foundry, vertex
agent = agentcore.AgentCoreToolset(tool_name="ask", description="d", agent_runtime_arn="x")
airflow_managed_agents.AgentWorkflowOperator(task_id="t", script="await ask('a')", toolsets=[agent])
agentcore.AgentCoreToolset(tool_name="a", description="d", agent_runtime_arn="{{ c }}").classify(ValueError())
cortex.CortexAgentToolset(tool_name="a", description="d", database="D", schema="S", agent_name="A").agent_ref
airflow_managed_agents.LLMWorkflowOperator(task_id="t", prompt="p", llm_conn_id="c", toolsets=[])
airflow_managed_agents.WorkflowToolset([])
import dataclasses
Ticket = dataclasses.make_dataclass("Ticket", [("id", int)])
table = {"rows": "s3://c@lake/*.parquet", "row_type": Ticket, "result_path": "s3://c@lake/o/all.parquet"}
airflow_managed_agents.AgentForEachOperator(task_id="t", script="row", toolsets=[agent], **table)
import airflow_managed_agents.decorators.agent_for_each
sdks = ("boto3", "botocore", "snowflake.connector", "azure.core", "google.auth", "a2a")
print("loaded:", [name for name in ("pydantic_monty", "pyarrow", "openlineage", *sdks) if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "loaded: []" in done.stdout
