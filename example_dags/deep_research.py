"""
Research runs that take an hour, and a task that holds no worker while it waits for them.

Once every run has been going for a minute, the task defers. The triggerer polls the runs and wakes the task as they
end. Needs the extra `snowflake` on the workers and the triggerer, and the connection `snowflake_default`.
"""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_managed_agents.toolsets.cortex import CortexAgentToolset

researcher = CortexAgentToolset(
    tool_name="research",
    description="Researches a question in depth.",
    database="STRATEGY",
    schema="AGENTS",
    agent_name="RESEARCHER",
    timeout=2 * 3600,  # For each run, over all wakings.
    replayable=True,  # So marking the task failed cancels its runs.
)

with DAG("deep_research", doc_md=__doc__):

    @task.agent_workflow(
        toolsets=[researcher],
        durable=True,
        deferrable=True,
        poll_interval=60,
        execution_timeout=timedelta(hours=5),
        retries=2,
    )
    async def compare(markets: list[str], *, research):
        import asyncio

        reports = await asyncio.gather(*[research(f"How is the market in {market} changing?") for market in markets])
        return await research("Which market should we enter first?\n" + "\n".join(reports))

    compare(["Brazil", "Japan", "Poland"])
