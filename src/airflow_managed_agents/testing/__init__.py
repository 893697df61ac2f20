"""Tools for testing Dags, scripts and toolsets with no cloud account."""

from airflow_managed_agents.testing.conformance import Play, Scenario, ToolsetConformance
from airflow_managed_agents.testing.fake_agent import Fail, FakeAgent, FakeCall
from airflow_managed_agents.testing.replay_safety import assert_replay_safe
from airflow_managed_agents.testing.tasks import run_task

__all__ = [
    "Fail",
    "FakeAgent",
    "FakeCall",
    "Play",
    "Scenario",
    "ToolsetConformance",
    "assert_replay_safe",
    "run_task",
]
