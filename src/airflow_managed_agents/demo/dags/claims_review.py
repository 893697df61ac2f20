"""The demo's Dag: a Cortex agent reviews each claim in a file, and an AgentCore agent opens the fraud tickets."""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, task
from pydantic import BaseModel

from airflow_managed_agents import AgentFunction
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


@task.agent_for_each(
    toolsets=[analyst, ticket_desk],
    rows="{{ var.value.claims_folder }}/claims.csv",
    result_path="{{ var.value.claims_folder }}/reviewed.jsonl",
    failure_path="{{ var.value.claims_folder }}/failed.jsonl",
    durable=True,
    retries=1,
    retry_delay=timedelta(seconds=1),
)
async def review(row: dict[str, str], *, ask_analyst: AgentFunction, open_ticket: AgentFunction) -> dict[str, Any]:
    claim = row["claim"]
    finding = await ask_analyst(f"Is claim {claim} unusual?")
    ticket = None
    if finding["unusual"]:
        ticket = await open_ticket(f"Look into claim {claim}: {finding['reason']}", key=claim)
    return {"claim": claim, "ticket": ticket, "finding": finding["reason"]}


with DAG("claims_review", doc_md=__doc__):
    review()  # type: ignore[call-arg, misc]  # The task supplies the row and the agents.
