"""Agents on Amazon Bedrock AgentCore Runtime."""

from airflow_managed_agents.toolsets.agentcore._toolset import AgentCoreToolset

__all__ = ["AgentCoreToolset"]
