"""A Dag that uses only what release 0.1.0 has, for tests/cluster/test_upgrade.py."""

from airflow.sdk import DAG, task

from tests.support.dag_agents import agentcore, cortex

with DAG("upgraded"):

    @task.agent_workflow(
        toolsets=[agentcore("ask", replayable=True), cortex("ticket", at_most_once=True)],
        durable=True,
        retries=3,
        queue="upgraded",
    )
    async def work(claims, *, ask, ticket):
        import asyncio

        async def review(claim):
            finding = await ask(claim)
            # One without a key is known by its prompt alone.
            return [finding, await (ticket(finding, key=claim) if claim < "c" else ticket(finding))]

        return await asyncio.gather(*[review(claim) for claim in claims])

    work(list("abcdef"))
