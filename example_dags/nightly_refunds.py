"""
Go over all open tickets every night, pay only for new ones, and refund each order once, whichever run meets it.

Needs the connection `aws_default`, the variables `judge_agent` and `refund_agent` with the runtimes' ARNs, and the
variable `lake` with a URI such as `s3://aws_default@my-bucket`.
"""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_managed_agents import AgentFunction, Cache, Ledger
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset

judge = AgentCoreToolset(
    tool_name="is_owed",
    description="Says whether a ticket calls for a refund.",
    agent_runtime_arn="{{ var.value.judge_agent }}",
    output_type=bool,
    replayable=True,
    cache=Cache("{{ var.value.lake }}/cache", ttl=timedelta(days=30), version="1"),
)
cashier = AgentCoreToolset(
    tool_name="refund",
    description="Refunds an order.",
    agent_runtime_arn="{{ var.value.refund_agent }}",
    at_most_once=True,
    ledger=Ledger("{{ var.value.lake }}/ledgers/refunds"),
)

with DAG("nightly_refunds"):

    @task.agent_for_each(toolsets=[judge, cashier], durable=True, retries=3)
    async def settle(row: dict, *, is_owed: AgentFunction, refund: AgentFunction) -> dict | None:
        if not await is_owed(row["text"]):
            return None
        return {"order": row["order"], "receipt": await refund(f"Refund order {row['order']}.", key=row["order"])}

    settle(rows="{{ var.value.lake }}/open_tickets.csv", result_path="{{ var.value.lake }}/refunded.jsonl")
