"""An agent on Microsoft Foundry as a toolset."""

from airflow_managed_agents.toolsets.foundry._toolset import FoundryAgentToolset

__all__ = ["FoundryAgentToolset"]
