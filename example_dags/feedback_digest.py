"""
A workflow as a function: summarize each review, then all the summaries.

The function's source runs in the sandbox, but ruff, mypy and an editor read it as ordinary Python. Needs the
connection `aws_default`, and the variable `writer_agent` with the runtime's ARN.
"""

import asyncio

from airflow.sdk import dag, task

from airflow_managed_agents import AgentFunction
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset

writer = AgentCoreToolset(
    tool_name="ask_writer",
    description="Summarizes text.",
    agent_runtime_arn="{{ var.value.writer_agent }}",
    replayable=True,
)


@dag
def feedback_digest():
    @task
    def fetch_reviews() -> list[str]:
        return ["The payout took five weeks.", "The app lost my photos twice.", "Friendly staff on the phone."]

    @task.agent_workflow(toolsets=[writer], durable=True, retries=3)
    async def digest(reviews: list[str], *, ask_writer: AgentFunction) -> str:
        summaries = await asyncio.gather(*[ask_writer(f"Summarize: {review}") for review in reviews])
        return await ask_writer("Name the main themes:\n" + "\n".join(summaries))

    digest(fetch_reviews())


feedback_digest()
