"""Parsing a Dag file with 50 tasks."""

import json
import subprocess
import sys
from functools import partial

from benchmarks.meter import Sample
from benchmarks.results import Table, Target, Unfinished, collect, ratio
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
_PRE_IMPORTED = {**_OURS, "imports": f"import airflow.providers.common.ai.toolsets.managed_agent\n{_OURS['imports']}"}
_THEIRS = {
    "imports": "from airflow.providers.common.ai.operators.agent import AgentOperator",
    "task": 'AgentOperator(task_id=region, toolsets=[agent], prompt=SCRIPT.replace("REGION", region), llm_conn_id="m")',
}


def parse(rig: Rig) -> list[Table]:
    """A Dag file with 50 tasks, parsed as Airflow's Dag processor does it."""

    def trial(parts: dict[str, str]) -> Sample:
        file = rig.folder() / "claims.py"
        file.write_text(_FILE.format(**parts))
        command = [sys.executable, "-m", "benchmarks.dag_processor", str(file)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=False)
        if done.returncode:
            raise Unfinished(done.stderr[-200:])
        return json.loads(file.with_suffix(".json").read_text())

    files = {"This provider": _OURS, "This provider, common.ai imported": _PRE_IMPORTED, "AgentOperator": _THEIRS}
    *ours, theirs = rows = collect({label: partial(trial, parts) for label, parts in files.items()}, rig.repeats)
    texts = ("Parse time, against AgentOperator's", "The same, where a Dag file imports common.ai")
    targets = [
        Target(text, ratio(row.median("parse"), theirs.median("parse")), 1.1)
        for text, row in zip(texts, ours, strict=True)
    ]
    return [Table("Parsing a Dag file with 50 tasks", ["parse", "parse_cold", "parse_warm"], rows, targets)]
