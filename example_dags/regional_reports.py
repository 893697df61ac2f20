"""
One script file, mapped over regions. Each region is a task of its own, with its own journal and retries.

Needs the connection `snowflake_default`.
"""

from airflow.sdk import DAG, task

from airflow_managed_agents import AgentWorkflowOperator
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset

analyst = CortexAgentToolset(
    tool_name="ask_analyst",
    description="Answers questions about paid claims.",
    database="CLAIMS",
    schema="AGENTS",
    agent_name="ANALYST",
    replayable=True,
)

with DAG("regional_reports", doc_md=__doc__):

    @task
    def list_regions() -> list[dict]:
        return [
            {"region": "north", "products": ["home", "motor"]},
            {"region": "south", "products": ["travel"]},
        ]

    AgentWorkflowOperator.partial(
        task_id="report",
        script_file="scripts/regional_report.py",
        toolsets=[analyst],
        max_calls=50,
        durable=True,
        retries=3,
    ).expand(inputs=list_regions())
