"""Tools for testing Dags, scripts and toolsets with no cloud account."""

from airflow_managed_agents.testing.conformance import Play, Scenario, ToolsetConformance

__all__ = ["Play", "Scenario", "ToolsetConformance"]
