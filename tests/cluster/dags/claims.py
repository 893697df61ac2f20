"""One durable workflow for each batch of claims, with two side effects for each claim."""

import os

from airflow.sdk import DAG, task

from airflow_managed_agents import AgentWorkflowOperator
from tests.support.dag_agents import agentcore, cortex


def signed(call):
    """Tell the agent which worker is calling."""
    return {"prompt": f"{call.prompt} from {os.getsid(0)}"}


with DAG("claims"):

    @task
    def batches(dag_run=None):
        return [{"claims": claims} for claims in dag_run.conf["batches"]]

    AgentWorkflowOperator.partial(
        task_id="work",
        toolsets=[
            agentcore("ask", replayable=True, max_concurrency=2, build_payload=signed),
            agentcore("ticket", at_most_once=True, build_payload=signed),
            cortex("notify", at_most_once=True),
        ],
        durable=True,
        retries=10,
        script="""
            import asyncio

            async def review(claim):
                finding = await ask(claim)
                number = await ticket(finding)
                return [finding, number, await notify(number, key=claim)]

            await asyncio.gather(*[review(claim) for claim in claims])
        """,
    ).expand(inputs=batches())
