"""An agent that speaks the Agent2Agent (A2A) protocol."""

from airflow_managed_agents.toolsets.a2a._toolset import A2AAgentToolset

__all__ = ["A2AAgentToolset"]
