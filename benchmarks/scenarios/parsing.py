"""Parsing a Dag file with 50 tasks."""

import json
import subprocess
import sys

from benchmarks.results import Row, Table, Target, ratio
from benchmarks.rig import Rig

_FILE = '''
from airflow.sdk import DAG
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
{imports}

agent = AgentCoreToolset(tool_name="ask", description="Answers.", agent_runtime_arn="{{{{ var.value.agent }}}}")
SCRIPT = """
    import asyncio

    async def review(claim):
        try:
            return await ask(f"Is claim {{claim}} unusual for region REGION?")
        except AgentRejected as refusal:
            return str(refusal)

    await asyncio.gather(*[review(claim) for claim in range(100)])
"""

with DAG("claims"):
    for region in map(str, range(50)):
        {task}
'''
_OURS = {
    "imports": "from airflow_managed_agents import AgentWorkflowOperator",
    "task": 'AgentWorkflowOperator(task_id=region, toolsets=[agent], script=SCRIPT.replace("REGION", region))',
}
_THEIRS = {
    "imports": "from airflow.providers.common.ai.operators.agent import AgentOperator",
    "task": 'AgentOperator(task_id=region, toolsets=[agent], prompt=SCRIPT.replace("REGION", region), llm_conn_id="m")',
}


def parse(rig: Rig) -> list[Table]:
    """A Dag file with 50 tasks, parsed as Airflow's Dag processor does it."""
    ours, theirs = rows = [Row("This provider"), Row("AgentOperator")]
    files = [rig.folder() / "claims.py" for _ in rows]
    for file, parts in zip(files, (_OURS, _THEIRS), strict=True):
        file.write_text(_FILE.format(**parts))
    for _ in range(rig.repeats):
        command = [sys.executable, "-m", "benchmarks.dag_processor", *files]
        done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
        for row, file in zip(rows, files, strict=True):
            if done.returncode:
                row.unfinished = " ".join(done.stderr.split())[-200:]
            else:
                row.samples.append(json.loads(file.with_suffix(".json").read_text()))
    targets = [Target("Parse time, against AgentOperator's", ratio(ours.median("parse"), theirs.median("parse")), 1.1)]
    return [Table("Parsing a Dag file with 50 tasks", ["parse", "parse_cold"], rows, targets)]
