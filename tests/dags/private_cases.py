"""A Dag for tests/airflow/test_privacy.py. Its marker words are put together at run time, so no Dag's text has one."""

import os

from airflow.sdk import DAG, Asset, get_parsing_context, task

from airflow_managed_agents import AgentWorkflowOperator
from tests.support.dag_agents import agentcore

# Only in the processes of this Dag's tasks, since the other tests share their Airflow.
if get_parsing_context().dag_id == "private":
    os.environ["AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS"] = "a" * 43 + "="

NAME = "{{ 'hush' ~ 'hush' }}"
SCRIPT = """
    await ticket(await ask(name), key=name)
"""


def tell_someone(context):
    (call,) = context["exception"].calls
    name = context["task"].inputs["name"]
    told = [call.tool, call.key == name, name in call.arguments["prompt"], call.settle_command]
    context["ti"].xcom_push("told", told)


with DAG("private"):
    AgentWorkflowOperator(
        task_id="work",
        script=SCRIPT,
        inputs={"name": NAME},
        toolsets=[agentcore(replayable=True), agentcore("ticket", at_most_once=True)],
        durable=True,
        on_failure_callback=tell_someone,
    )

    @task.agent_workflow(toolsets=[agentcore("check")], retries=1, outlets=[Asset("private_checks")])
    async def checked(name, *, check):
        return len([await check(f"{name} {n}") for n in range(2)])

    checked.expand(name=[NAME])
