"""Dags for tests/airflow/test_llm_workflow.py."""

from airflow.providers.common.ai.operators.agent import AgentOperator
from airflow.sdk import DAG

from airflow_managed_agents import LLMWorkflowOperator, WorkflowTool, WorkflowToolset
from tests.support.dag_agents import agentcore

COMMON = {"task_id": "work", "prompt": "Look into {{ dag.dag_id }}.", "llm_conn_id": "{{ dag_run.conf.llm }}"}

with DAG("llm_durable"):
    LLMWorkflowOperator(**COMMON, toolsets=[agentcore(replayable=True)], durable=True, retries=1)

with DAG("llm_approval"):
    LLMWorkflowOperator(**COMMON, toolsets=[agentcore()], require_approval=True, retries=1)

with DAG("llm_agent_operator"):
    toolset = WorkflowToolset([WorkflowTool(agentcore(), max_calls=2)], background=True)
    AgentOperator(**COMMON, toolsets=[toolset], durable=True, retries=1)
