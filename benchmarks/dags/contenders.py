"""One Dag for each contender, with one task, ``review``."""

from datetime import timedelta

from airflow.sdk import DAG, task

from benchmarks.contenders import TEMPORAL
from benchmarks.contenders.operators import CodeModeAgent, Library, OneCall, Provider, TableProvider, assignment
from benchmarks.kills import MOST_KILLS

REVIEW = {"task_id": "review", "retries": 1, "retry_delay": timedelta(0)}

for name in ("durable", "plain"):
    with DAG(name):
        Provider(script="None", toolsets=[], durable=name == "durable", **REVIEW | {"retries": MOST_KILLS})

with DAG("durable_table"):
    TableProvider(script="None", toolsets=[], durable=True, rows=[{}], result_path="/results.jsonl", **REVIEW)

for name in ("asyncio", "code_mode", "dynamic_workflow", "dbos", *TEMPORAL):
    with DAG(name):
        Library(**REVIEW)

for name in ("agent_operator", "agent_operator_threads", "agent_operator_durable"):
    with DAG(name):
        durable = name.endswith("durable")
        CodeModeAgent(prompt="Go.", llm_conn_id="model", durable=durable, enable_tool_logging=False, **REVIEW)


@task
def prompts(**context):
    return assignment(context)[0].prompts


with DAG("mapping"):
    OneCall.partial(**REVIEW).expand(prompt=prompts())
