"""
A Cortex agent reviews claims, and an AgentCore agent opens a ticket for each unusual one.

A retry replays the finished reviews and opens no ticket twice. Needs the connections `snowflake_default` and
`aws_default`, and the variable `ticket_agent` with the runtime's ARN.
"""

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
    replayable=True,  # It only reads, so a stored answer is as good as a new one.
)
ticket_desk = AgentCoreToolset(
    tool_name="open_ticket",
    description="Opens a fraud ticket and returns its number.",
    agent_runtime_arn="{{ var.value.ticket_agent }}",
    at_most_once=True,  # It changes things, so a call is never repeated on a guess.
)

with DAG("fraud_tickets", doc_md=__doc__):

    @task
    def fetch_claims() -> list[str]:
        return ["C-101", "C-103", "C-105", "C-106"]

    AgentWorkflowOperator(
        task_id="review",
        toolsets=[analyst, ticket_desk],
        inputs={"claims": fetch_claims()},
        durable=True,
        retries=3,
        script="""
            import asyncio

            async def review(claim):
                try:
                    finding = await ask_analyst(f"Is claim {claim} unusual?")
                except AgentRejected as refusal:
                    return {"claim": claim, "skipped": str(refusal)}
                ticket = None
                if finding["unusual"]:
                    # With a key, the call stays the same one even if its prompt is edited between tries.
                    ticket = await open_ticket(f"Look into claim {claim}: {finding['reason']}", key=claim)
                return {"claim": claim, "ticket": ticket}

            await asyncio.gather(*[review(claim) for claim in claims])
        """,
    )
