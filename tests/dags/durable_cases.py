"""Dags for tests/airflow/test_durable.py and test_dag_test.py."""

from airflow.sdk import DAG, Variable, task

from airflow_managed_agents import AgentWorkflowOperator
from tests.support.dag_agents import agentcore, cortex

ASK, TICKET = agentcore(replayable=True), agentcore("ticket", at_most_once=True)

FAN_OUT = """
    import asyncio
    await asyncio.gather(*[ask(f"q{n}") for n in range(int(count))])
"""

CHAINS = """
    import asyncio

    async def chain(n):
        return await ticket(await ask(f"q{n}"))

    await asyncio.gather(*[chain(n) for n in range(int(count))])
"""

# Which worker takes which item, and so every prompt, depends on the order of the answers.
POOL = """
    import asyncio

    todo, done = list(range(int(count))), []

    async def worker(name):
        while todo:
            done.append(await ask(f"{name} takes {todo.pop()} after {len(done)}"))

    await asyncio.gather(*[worker(name) for name in "abcd"])
    await last("report")
    done
"""

DAGS = {}


def define(name, script, toolsets, **options):
    with DAG(f"durable_{name}") as DAGS[name]:
        inputs = {"count": "{{ dag_run.conf.count }}"}
        AgentWorkflowOperator(task_id="work", script=script, toolsets=toolsets, inputs=inputs, durable=True, **options)


define("fan_out", FAN_OUT, [ASK], retries=1)
define("fan_out_cortex", FAN_OUT, [cortex(replayable=True)], retries=1)
define("chains", CHAINS, [ASK, TICKET], retries=2)
define("pool", POOL, [ASK, agentcore("last", replayable=True)], retries=1)
for on_clear in ("auto", "resume", "restart"):
    define(f"on_clear_{on_clear}", FAN_OUT, [ASK], on_clear=on_clear)
# Airflow refuses to push a list as several XComs, once the script has ended.
define("unpushable", FAN_OUT, [ASK], multiple_outputs=True)

with DAG("durable_mapped"):

    @task
    def batches(dag_run=None):
        return [{"prompts": prompts} for prompts in Variable.get(dag_run.conf["ask"], deserialize_json=True)]

    AgentWorkflowOperator.partial(
        task_id="work",
        toolsets=[ASK],
        durable=True,
        on_clear="resume",
        script="[await ask(prompt) for prompt in prompts]",
    ).expand(inputs=batches())
