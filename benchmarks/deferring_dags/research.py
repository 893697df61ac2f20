"""The task of the ``defer`` scenario."""

from airflow.sdk import DAG, task

from airflow_managed_agents import AgentWorkflowOperator
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset

researcher = CortexAgentToolset(
    tool_name="ask",
    description="Answers.",
    database="DB",
    schema="S",
    agent_name="A",
    snowflake_conn_id="cortex",
    timeout=3600,
    replayable=True,
)

with DAG("warm_up"):
    task(task_id="nothing")(lambda: None)()

with DAG("research"):
    AgentWorkflowOperator(
        task_id="review",
        script="import asyncio\nawait asyncio.gather(*[ask(str(number)) for number in range(10)])",
        toolsets=[researcher],
        durable=True,
        deferrable=True,
        defer_after=10,
    )
