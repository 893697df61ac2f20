"""Sandboxed, durable Python workflows over cloud-hosted AI agents, for Apache Airflow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_managed_agents.authoring.toolset import WorkflowToolset
    from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
    from airflow_managed_agents.memories import Cache, Ledger
    from airflow_managed_agents.operators.agent_for_each import AgentForEachOperator
    from airflow_managed_agents.operators.agent_workflow import AgentWorkflowOperator
    from airflow_managed_agents.operators.llm_workflow import LLMWorkflowOperator
    from airflow_managed_agents.options import WorkflowTool
    from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
    from airflow_managed_agents.workflow.api import AgentFunction, Workflow

__all__ = [
    "AgentFailed",
    "AgentForEachOperator",
    "AgentFunction",
    "AgentRejected",
    "AgentWorkflowOperator",
    "BaseManagedAgentToolset",
    "Cache",
    "LLMWorkflowOperator",
    "Ledger",
    "Workflow",
    "WorkflowTool",
    "WorkflowToolset",
]

# Airflow imports this package while it discovers providers, when importing Airflow back would be a cycle.
_MODULES = {
    "AgentFailed": "exceptions",
    "AgentForEachOperator": "operators.agent_for_each",
    "AgentFunction": "workflow.api",
    "AgentRejected": "exceptions",
    "AgentWorkflowOperator": "operators.agent_workflow",
    "BaseManagedAgentToolset": "toolsets.base",
    "LLMWorkflowOperator": "operators.llm_workflow",
    "Cache": "memories",
    "Ledger": "memories",
    "Workflow": "workflow.api",
    "WorkflowTool": "options",
    "WorkflowToolset": "authoring.toolset",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
