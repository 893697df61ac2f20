"""The demo's Dag: a Cortex agent reviews each claim, and an AgentCore agent opens a ticket for an unusual one."""

from datetime import timedelta

from airflow.sdk import DAG, task
from pydantic import BaseModel

from airflow_managed_agents import AgentWorkflowOperator
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset


class Finding(BaseModel):
    unusual: bool
    reason: str


analyst = CortexAgentToolset(
    tool_name="ask_analyst",
    description="Answers questions about paid claims.",
    database="CLAIMS",
    schema="AGENTS",
    agent_name="ANALYST",
    output_type=Finding,
    replayable=True,
)
ticket_desk = AgentCoreToolset(
    tool_name="open_ticket",
    description="Opens a fraud ticket and returns its number.",
    agent_runtime_arn="arn:aws:bedrock-agentcore:us-east-1:123456789012:runtime/tickets-0123456789",
    at_most_once=True,
)

with DAG("claims_review", doc_md=__doc__):

    @task
    def fetch_claims() -> list[str]:
        return [f"C-{number}" for number in range(101, 113)]

    AgentWorkflowOperator(
        task_id="review",
        toolsets=[analyst, ticket_desk],
        inputs={"claims": fetch_claims()},
        durable=True,
        retries=1,
        retry_delay=timedelta(seconds=1),
        script="""
            import asyncio

            async def review(claim):
                try:
                    finding = await ask_analyst(f"Is claim {claim} unusual?")
                except AgentRejected as refusal:
                    return {"claim": claim, "ticket": None, "note": f"skipped: {refusal}"}
                ticket = None
                if finding["unusual"]:
                    ticket = await open_ticket(f"Look into claim {claim}: {finding['reason']}", key=claim)
                return {"claim": claim, "ticket": ticket, "note": finding["reason"]}

            await asyncio.gather(*[review(claim) for claim in claims])
        """,
    )
