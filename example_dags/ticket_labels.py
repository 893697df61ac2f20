"""
A table in, a table out: label each support ticket in a folder of CSV files.

A ticket that does not fit `Ticket`, or that the agent turns down, goes to the failure file. A retry pays only for the
tickets that are left. Needs the connection `aws_default`, the variable `classifier_agent` with the runtime's ARN, the
variable `lake` with a URI such as `s3://aws_default@my-bucket`, and the `parquet` extra.
"""

from typing import Literal

from airflow.sdk import dag, task
from typing_extensions import TypedDict

from airflow_managed_agents import AgentFunction
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset


class Ticket(TypedDict):
    id: int
    text: str


class Label(TypedDict):
    topic: Literal["billing", "delivery", "other"]
    urgent: bool


classifier = AgentCoreToolset(
    tool_name="classify",
    description="Labels a support ticket.",
    agent_runtime_arn="{{ var.value.classifier_agent }}",
    output_type=Label,
    replayable=True,
)


@dag(params={"day": "2030-03-04"})
def ticket_labels():
    @task.agent_for_each(
        toolsets=[classifier],
        rows="{{ var.value.lake }}/tickets/{{ params.day }}/*.csv",
        row_type=Ticket,
        result_path="{{ var.value.lake }}/labels/{{ params.day }}.parquet",
        failure_path="{{ var.value.lake }}/failed/{{ params.day }}.jsonl",
        durable=True,
        retries=3,
    )
    async def label(row: Ticket, *, classify: AgentFunction) -> dict | None:
        if not row["text"].strip():
            return None
        return {"id": row["id"], **await classify(row["text"])}

    label()


ticket_labels()
