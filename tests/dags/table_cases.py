"""Dags for tests/airflow/test_tables.py. Each run's conf has the folder that it works in."""

import os
from pathlib import Path
from typing import TypedDict

from airflow.sdk import DAG, get_parsing_context, task, task_group

from airflow_managed_agents import AgentForEachOperator
from tests.support.dag_agents import agentcore

# Only in the processes of this Dag's tasks, since the other tests share their Airflow.
if get_parsing_context().dag_id == "table_private":
    os.environ["AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS"] = "a" * 43 + "="


class Ticket(TypedDict):
    id: int
    text: str


FOLDER = "{{ dag_run.conf.folder }}"
COMMON = {"toolsets": [agentcore(replayable=True)], "row_type": Ticket, "durable": True}
SCRIPT = '{"id": row["id"], "answer": await ask(row["text"])}'


@task.agent_for_each(rows=f"{FOLDER}/*.csv", result_path=f"{FOLDER}/out/labels.jsonl", **COMMON)
async def work(row: Ticket, *, ask):
    return {"id": row["id"], "answer": await ask(row["text"]), "number": int(row["text"].split()[-1])}


with DAG("table"):
    work.override(retries=1)(failure_path=f"{FOLDER}/out/failed.jsonl")

with DAG("table_private"):
    work(failure_path=f"{FOLDER}/out/failed.jsonl")
    work.override(task_id="strict")(rows=[{"id": 1, "text": "{{ 'hush' ~ 'hush' }}"}])

with DAG("table_mapped"):

    @task
    def files(dag_run=None):
        return sorted(map(str, Path(dag_run.conf["folder"]).glob("*.csv")))

    AgentForEachOperator.partial(
        task_id="work", script=SCRIPT, result_path=FOLDER + "/out/{{ ti.map_index }}.jsonl", **COMMON
    ).expand(rows=(found := files()))

    @task_group
    def group(file):
        AgentForEachOperator(task_id="shared", script=SCRIPT, rows=file, result_path=f"{FOLDER}/one.jsonl", **COMMON)

    group.expand(file=found)
