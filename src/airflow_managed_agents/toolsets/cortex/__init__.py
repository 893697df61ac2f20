"""Snowflake Cortex Agents."""

from airflow_managed_agents.toolsets.cortex._toolset import CortexAgentToolset

__all__ = ["CortexAgentToolset"]
