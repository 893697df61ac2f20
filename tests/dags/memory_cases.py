"""The Dags for tests/airflow/test_memories.py."""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_managed_agents import AgentWorkflowOperator, Cache, Ledger, WorkflowTool
from tests.support.dag_agents import agentcore

cache = Cache("{{ dag_run.conf.root }}/cache", ttl=timedelta(days=1), version="{{ dag_run.conf.version }}")
refund = WorkflowTool(agentcore("refund", at_most_once=True), ledger=Ledger("{{ dag_run.conf.root }}/refunds"))

with DAG("memories"):

    @task
    def orders(dag_run=None):
        return dag_run.conf["orders"]

    @task.agent_workflow(toolsets=[agentcore(replayable=True, cache=cache), refund], durable=True)
    async def work(order, *, ask, refund):
        return [await ask(order), await refund(order, key=order)]

    work.expand(order=orders())

with DAG("claimed"):
    patient = WorkflowTool(agentcore("refund", at_most_once=True, timeout=600), ledger=refund.ledger)
    hasty = WorkflowTool(agentcore("refund", at_most_once=True, timeout=2), ledger=refund.ledger)
    script = "await refund('a', key='a')"
    AgentWorkflowOperator(task_id="work", script=script, toolsets=[patient], durable=True)

with DAG("met"):
    AgentWorkflowOperator(task_id="work", script=script, toolsets=[hasty], durable=True)
