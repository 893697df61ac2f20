"""
Three agents vote on a refund. One that crashes or gives no proper vote abstains, and a person decides a tie.

An outage is not an abstention: no script can catch one, so Airflow retries the task. Needs the connection
`aws_default`, and the variables `policy_agent`, `fraud_agent` and `service_agent` with the runtimes' ARNs.
"""

import asyncio
from typing import Literal

from airflow.sdk import dag, task
from pydantic import BaseModel

from airflow_managed_agents import AgentFailed, AgentFunction, AgentRejected
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset


class Ballot(BaseModel):
    vote: Literal["approve", "deny"]


panel = [
    AgentCoreToolset(
        tool_name=name,
        description=f"Judges a refund as the {name} team would.",
        agent_runtime_arn="{{ var.value." + name + "_agent }}",
        output_type=Ballot,
        timeout=120,
    )
    for name in ("policy", "fraud", "service")
]


@dag(params={"request": "Refund $180 for a cancelled trip."})
def refund_vote():
    @task.agent_workflow(toolsets=panel, max_failures=1, retries=2)
    async def decide(request: str, *, policy: AgentFunction, fraud: AgentFunction, service: AgentFunction) -> dict:
        async def vote(judge: AgentFunction) -> str:
            try:
                ballot = await judge(f"Should we approve this? {request}")
            except (AgentRejected, AgentFailed):
                return "abstain"
            return ballot["vote"]

        votes = await asyncio.gather(vote(policy), vote(fraud), vote(service))
        majority = [choice for choice in ("approve", "deny") if votes.count(choice) >= 2]
        return {"decision": majority[0] if majority else "ask a person", "votes": votes}

    decide("{{ params.request }}")


refund_vote()
