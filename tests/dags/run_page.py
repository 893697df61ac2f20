"""Dags for the tests of the run page and of show, settle and reset."""

import os

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

from airflow_managed_agents import AgentWorkflowOperator
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset

ARN = "arn:aws:bedrock-agentcore:us-east-1:123456789012:runtime/demo-0123456789"


def agent(name, **options):
    return AgentCoreToolset(
        tool_name=name, description="An agent.", agent_runtime_arn=ARN, aws_conn_id=f"run_page_{name}", **options
    )


with DAG("run_page"):
    AgentWorkflowOperator(
        task_id="review",
        toolsets=[agent("ask_analyst", replayable=True), agent("open_ticket", at_most_once=True)],
        durable=True,
        script="""
            import asyncio
            findings = await asyncio.gather(*[ask_analyst(f"Is claim {n} unusual?") for n in (1, 2, 3)])
            ticket = await open_ticket(findings[1], key="claim-2")
            {"ticket": ticket}
        """,
    )

with DAG("run_page_rows"):
    AgentWorkflowOperator(
        task_id="review",
        toolsets=[agent("ask_analyst", replayable=True), agent("open_ticket", at_most_once=True)],
        durable=True,
        script="""
            import asyncio
            async def one(row):
                try:
                    return await open_ticket(await ask_analyst(row), key=row)
                except AgentFailed as error:
                    return str(error).partition(":")[0]
            await asyncio.gather(*[one(row) for row in ("good", "choking", "lost", "fine")])
        """,
    )

with DAG("run_page_mapped"):
    AgentWorkflowOperator.partial(
        task_id="each", toolsets=[FakeAgent("ask", replayable=True)], durable=True, script="await ask(region)"
    ).expand(inputs=[{"region": "north"}, {"region": "south"}])

with DAG("run_page_private"):
    AgentWorkflowOperator.partial(
        task_id="each",
        toolsets=[agent("ask_analyst", replayable=True), agent("open_ticket", at_most_once=True)],
        durable=True,
        script="await open_ticket(await ask_analyst(claim), key='claim')",
        # The workers that all tests share have no [managed_agents] section.
        pre_execute=lambda context: os.environ.update(context["dag_run"].conf),
    ).expand(inputs=[{"claim": "fine"}, {"claim": "lost"}])

# The scheduler ends this task with no worker. Tests give it a journal that the engine wrote in their own process.
with DAG("run_page_blank"):
    EmptyOperator(task_id="review")
