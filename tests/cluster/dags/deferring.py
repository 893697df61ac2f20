"""Dags for tests/cluster/test_deferral.py. Each has a retry, so that a test can see that it was not used."""

from datetime import timedelta

from airflow.sdk import DAG, get_parsing_context, task

from airflow_managed_agents import AgentForEachOperator, AgentWorkflowOperator
from tests.support.dag_agents import agentcore, cortex

DEFERRING = {"durable": True, "deferrable": True, "defer_after": 2, "poll_interval": 5, "retries": 1}
ASK = cortex(replayable=True, timeout=3600)

with DAG("research"):

    @task.agent_workflow(toolsets=[ASK], **DEFERRING)
    async def work(topic, *, ask):
        import asyncio

        return await asyncio.gather(*[ask(f"{topic}.{number}") for number in range(10)])

    work.expand(topic=list(range(20)))

with DAG("read_and_act"):
    AgentWorkflowOperator(
        task_id="work",
        toolsets=[ASK, cortex("act", at_most_once=True)],
        script="import asyncio\nawait asyncio.gather(ask('a'), ask('b'), act('c'))",
        **DEFERRING,
    )

with DAG("two_steps"):
    AgentWorkflowOperator(
        task_id="work",
        toolsets=[agentcore("plan"), cortex(replayable=True, snowflake_conn_id="{{ var.value.connection }}")],
        inputs={"word": "{{ var.value.word }}"},
        script="[await plan(word), await ask(f'first {word}'), await ask(f'second {word}')]",
        **DEFERRING,
    )

with DAG("impatient"):
    AgentWorkflowOperator(
        task_id="work",
        toolsets=[ASK],
        script="[await ask('first'), await ask('second')]",
        execution_timeout=timedelta(seconds=150),
        **DEFERRING | {"retries": 0},
    )

# The scheduler would wait for five minutes more than the sleep.
if get_parsing_context().dag_id == "unwatched":
    from airflow_managed_agents.operators import segment

    segment._TRIGGERERS_SLACK = 1

with DAG("unwatched"):
    AgentWorkflowOperator(
        task_id="work",
        toolsets=[ASK],
        script="import asyncio\nawait asyncio.gather(ask('a'), asyncio.sleep(75))",
        **DEFERRING,
    )

with DAG("rows"):
    AgentForEachOperator(
        task_id="work",
        toolsets=[ASK],
        rows=[{"id": number} for number in range(6)],
        script="""{"id": row["id"], "answer": await ask(f"row {row['id']}")}""",
        result_path="{{ dag_run.conf.result }}",
        **DEFERRING,
    )
