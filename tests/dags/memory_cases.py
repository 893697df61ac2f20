"""The Dag for tests/airflow/test_memories.py."""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_managed_agents import Cache, Ledger, WorkflowTool
from tests.support.dag_agents import agentcore

cache = Cache("{{ dag_run.conf.root }}/cache", ttl=timedelta(days=1), version="{{ dag_run.conf.version }}")
refund = WorkflowTool(agentcore("refund", at_most_once=True), ledger=Ledger("{{ dag_run.conf.root }}/refunds"))

with DAG("memories"):

    @task
    def orders(dag_run=None):
        return dag_run.conf["orders"]

    @task.agent_workflow(toolsets=[agentcore(replayable=True, cache=cache), refund], durable=True, on_clear="restart")
    async def work(order, *, ask, refund):
        return [await ask(order), await refund(order, key=order)]

    work.expand(order=orders())
