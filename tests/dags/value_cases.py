"""Dags for tests/airflow/test_values.py and tests/plugin/test_page_helpers.py."""

from datetime import date
from decimal import Decimal
from uuid import UUID

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import DAG, task

from airflow_managed_agents import AgentFunction
from airflow_managed_agents.testing import FakeAgent

SHARES = 0

with DAG("values"):

    @task
    def row():
        return {"paid": Decimal("1.25"), "on": date(2026, 1, 2), "id": UUID(int=1)}

    @task
    def frame():
        import pandas as pd

        return pd.DataFrame({"n": [1.5, None]})

    @task.agent_workflow(toolsets=[])
    async def read(row, frame, reply, logical_date):
        answered = [reply["chosen_options"], reply["responded_at"] > logical_date]
        return [[repr(row[name]) for name in ("paid", "on", "id")], frame, answered, logical_date.isoformat()]

    # It runs first and alone, so that the test can tell from the scheduler's log when its worker has left.
    person = HITLOperator(task_id="person", subject="Go on?", options=["yes", "no"])
    read(person >> row(), person >> frame(), person.output)


async def share_of(ask, claim):
    answer = await ask(claim)
    return len(answer) / SHARES


with DAG("helper_fails"):

    @task.agent_workflow(toolsets=[FakeAgent("ask")])
    async def review(*, ask: AgentFunction):
        return await share_of(ask, "a")

    review()
