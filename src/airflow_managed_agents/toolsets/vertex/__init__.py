"""An agent on Vertex AI Agent Engine."""

from airflow_managed_agents.toolsets.vertex._toolset import AgentEngineToolset

__all__ = ["AgentEngineToolset"]
