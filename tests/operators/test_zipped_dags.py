"""A Dag in a zip archive, imported by Airflow's own Dag bag."""

import sys
import zipfile

import pytest
from airflow.dag_processing.dagbag import DagBag
from airflow.sdk.exceptions import AirflowFailException

from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.script.source import MAX_SCRIPT_BYTES, Script

DAG_FILE = """\
from airflow.sdk import DAG, task
from airflow_managed_agents import AgentWorkflowOperator

def double(n): return 2 * n

with DAG("zipped"):
    AgentWorkflowOperator(task_id="file", toolsets=[], script_file="./scripts/sum.py")
    AgentWorkflowOperator(task_id="beside", toolsets=[], script_file="../beside.py")
    AgentWorkflowOperator(task_id="inline", toolsets=[], script="1 / 0")

    @task.agent_workflow(toolsets=[])
    async def decorated(): return double(2)

    decorated()
"""


@pytest.fixture
def archive(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "dags.zip", "w", zipfile.ZIP_DEFLATED) as files:
        files.writestr("zipped_dag.py", DAG_FILE)
        files.writestr("scripts/sum.py", "1 + 2")
        files.writestr("scripts/large.py", "#" * (MAX_SCRIPT_BYTES + 1))
    (tmp_path / "beside.py").write_text("5")
    yield path
    sys.modules.pop("zipped_dag", None)


def test_every_kind_of_script_runs(archive):
    bag = DagBag(archive)
    assert bag.import_errors == {}
    tasks = bag.dags["zipped"].task_dict
    assert [tasks[name].execute({}) for name in ("file", "decorated", "beside")] == [3, 4, 5]
    with pytest.raises((ScriptError, AirflowFailException), match=r"dags\.zip/zipped_dag\.py, line 9 "):
        tasks["inline"].execute({})


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("dags.zip/scripts/gone.py", "dags.zip holds no such file"),
        ("dags.zip/scripts/large.py", "larger than the limit"),
        ("beside.py/a.py", "beside.py is neither a folder nor a zip archive"),
    ],
)
def test_a_script_that_cannot_be_read(archive, path, message):
    with pytest.raises(ScriptError, match=message):
        Script.from_file(archive.parent / path)
