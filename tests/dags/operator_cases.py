"""Dags for tests/airflow/test_failures.py, test_templates.py and test_stopping.py."""

import asyncio
from datetime import timedelta

from airflow.providers.common.ai.operators.agent import AgentOperator
from airflow.sdk import DAG, task

from airflow_managed_agents import AgentFunction, AgentWorkflowOperator, WorkflowTool
from tests.support.dag_agents import ARN, agentcore, cortex

SWALLOW_EVERYTHING = """
    try:
        answer = await ask("private question")
    except Exception:
        answer = "swallowed"
    {"answer": answer}
"""

for vendor in (agentcore, cortex):
    with DAG(f"operator_{vendor.__name__}"):
        AgentWorkflowOperator(task_id="work", toolsets=[vendor()], script=SWALLOW_EVERYTHING, retries=2)

with DAG("operator_common_ai"):
    AgentOperator(task_id="work", prompt="Ask.", llm_conn_id="test_model", toolsets=[agentcore()], retries=2)

with DAG("operator_budget"):
    AgentWorkflowOperator(
        task_id="work",
        toolsets=[agentcore()],
        max_calls=7,
        retries=2,
        script="""
            import asyncio

            async def branch(n):
                await asyncio.sleep(n * stagger)
                try:
                    return await ask(f"q{n}")
                except Exception:
                    return None

            await asyncio.gather(*[branch(n) for n in range(40)])
        """,
        inputs={"stagger": 0.2},
    )

with DAG("operator_script_error"):
    AgentWorkflowOperator(
        task_id="work",
        toolsets=[agentcore()],
        retries=2,
        script="""
            answer = await ask("q")
            int(answer)  # The operator's mistake.
        """,
    )

    @task.agent_workflow(toolsets=[agentcore()], retries=2)
    async def function(*, ask: AgentFunction):
        answer = await ask("q")
        return int(answer)  # The function's mistake.

    function()

with DAG("operator_templates"):

    @task
    def text():
        return "{{ 6 * 7 }} {% if"

    @task
    def texts():
        return ["{{ ds }}", "{{ 6 * 7 }}"]

    @task
    def quoted(text):
        return f"'{text}'"

    @task
    def all_inputs():
        return [{"text": "{{ ds }}"}, {"text": "{{ 6 * 7 }}"}]

    one, many = text(), texts()
    mapped = quoted.expand(text=many)
    per_index = agentcore(
        agent_runtime_arn=ARN.replace("agent-", "agent{{ ti.map_index }}-"),
        aws_conn_id="{{ dag_run.conf['ask' ~ ti.map_index] }}",
    )

    AgentWorkflowOperator(
        task_id="work",
        toolsets=[agentcore()],
        inputs={"one": one, "nested": {"mapped": mapped}, "own": "{{ dag.dag_id }}"},
        script="[await ask(text) for text in [one, *nested['mapped'], own, '{{ in the script }}']]",
    )

    AgentWorkflowOperator.partial(
        task_id="expanded", toolsets=[WorkflowTool(per_index, max_calls=1)], script="await ask(text)", on_event=id
    ).expand(inputs=all_inputs())

    @task.agent_workflow(toolsets=[per_index], on_event=lambda event: None)
    async def decorated(text: str, suffix: str, own: str, *, ask: AgentFunction):
        return await asyncio.gather(ask(text + suffix), ask(own))

    decorated.partial(suffix=one, own="{{ task.task_id }}").expand(text=mapped)

    @task
    def all_rows():
        return [{"inputs": {"text": "{{ 6 * 7 }}"}}]

    AgentWorkflowOperator.partial(task_id="rows", toolsets=[], script="text").expand_kwargs(all_rows())

    @task.agent_workflow(toolsets=[])
    async def decorated_rows(text: str, own: str):
        return [text, own]

    decorated_rows.partial(own="{{ dag.dag_id }}").expand_kwargs(all_inputs())

STOPPED = {
    "toolsets": [agentcore(replayable=True), agentcore("ticket", at_most_once=True)],
    "durable": True,
    "max_concurrency": 4,
    "script": """
        import asyncio
        await asyncio.gather(ticket("t"), *[ask(f"q{n}") for n in range(10)])
    """,
}

with DAG("operator_stopped"):
    AgentWorkflowOperator(task_id="work", **STOPPED)

with DAG("operator_timed_out"):
    AgentWorkflowOperator(task_id="work", execution_timeout=timedelta(seconds=20), **STOPPED)

with DAG("operator_spinning"):
    AgentWorkflowOperator(
        task_id="work",
        toolsets=[cortex()],
        resource_limits="unlimited",
        script="await ask('q')\nwhile True:\n    pass",
    )
