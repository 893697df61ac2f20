"""Toolsets for the test Dags. Each finds its server through the connection that the run's conf names."""

from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset

ARN = "arn:aws:bedrock-agentcore:us-east-1:123456789012:runtime/agent-0123456789"


def agentcore(name="ask", **options):
    where = {"agent_runtime_arn": ARN, "aws_conn_id": f"{{{{ dag_run.conf.{name} }}}}"}
    return AgentCoreToolset(tool_name=name, description="Answers.", **where | options)


def cortex(name="ask", **options):
    where = {"database": "D", "schema": "S", "agent_name": "A", "snowflake_conn_id": f"{{{{ dag_run.conf.{name} }}}}"}
    return CortexAgentToolset(tool_name=name, description="Answers.", **where | options)
