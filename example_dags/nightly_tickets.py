"""
Go over all open tickets every night: draft a reply to each, refund some, and have a few researched in depth.

Each CSV file in `tickets/` is one task. A ticket that was there yesterday comes from the cache, and an order is
refunded once, whichever run meets it. A ticket that the classifier always fails on goes to the failure file. A task
that only waits for research gives up its worker.

Needs a triggerer, the connections `aws_default` and `snowflake_default`, the variables `triage_agent` and
`refund_agent` with the runtimes' ARNs, and the variable `lake` with a URI such as `s3://aws_default@my-bucket`.
Tickets hold personal data, so set `journal_path` and `encryption_keys` under `[managed_agents]`.
"""

from datetime import timedelta
from typing import Literal

from airflow.sdk import DAG, ObjectStoragePath, task
from typing_extensions import TypedDict

from airflow_managed_agents import AgentFunction, Cache, Ledger
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset

LAKE = "{{ var.value.lake }}"


class Ticket(TypedDict):
    id: str
    order: str
    text: str


class Triage(TypedDict):
    action: Literal["reply", "refund", "research"]
    draft: str


# All tasks, and any backfill, share its quota. Each finds its share from the refusals, so there is no rate_limit.
classifier = AgentCoreToolset(
    tool_name="classify",
    description="Says what a ticket calls for, and drafts a reply.",
    agent_runtime_arn="{{ var.value.triage_agent }}",
    output_type=Triage,
    max_concurrency=6,
    replayable=True,
    cache=Cache(f"{LAKE}/cache", ttl=timedelta(days=30), version="1"),
)
cashier = AgentCoreToolset(
    tool_name="refund",
    description="Refunds an order.",
    agent_runtime_arn="{{ var.value.refund_agent }}",
    timeout=60,  # Also how long a task waits for a refund that another has claimed.
    max_concurrency=4,
    at_most_once=True,
    ledger=Ledger(f"{LAKE}/ledgers/refunds"),
)
researcher = CortexAgentToolset(
    tool_name="research",
    description="Researches a ticket in depth.",
    database="SUPPORT",
    schema="AGENTS",
    agent_name="RESEARCHER",
    timeout=2 * 3600,
    max_concurrency=6,  # So that hour-long runs leave the other agents their places.
    replayable=True,
)

with DAG("nightly_tickets", doc_md=__doc__):

    @task(retries=2)
    def ticket_files(lake: str) -> list[str]:
        return [
            f"{lake}/tickets/{name}" for name in sorted(f.name for f in ObjectStoragePath(lake).glob("tickets/*.csv"))
        ]

    @task.agent_for_each(
        toolsets=[classifier, cashier, researcher],
        row_type=Ticket,
        result_path=LAKE + "/handled/{{ run_id }}/{{ ti.map_index }}.jsonl",
        failure_path=LAKE + "/failed/{{ run_id }}/{{ ti.map_index }}.jsonl",
        durable=True,
        deferrable=True,
        defer_after=20,
        call_retries=3,
        give_up_after=3,
        retries=10,
    )
    async def handle(row: Ticket, *, classify: AgentFunction, refund: AgentFunction, research: AgentFunction) -> dict:
        triage = await classify(row["text"])
        outcome = None
        if triage["action"] == "refund":
            outcome = await refund(f"Refund order {row['order']}.", key=row["order"])
        elif triage["action"] == "research":
            outcome = await research(row["text"])
        return {"id": row["id"], **triage, "outcome": outcome}

    handle.expand(rows=ticket_files(LAKE))
