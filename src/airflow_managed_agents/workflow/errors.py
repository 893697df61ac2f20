"""Why a run ends, other than an agent's own error. This is the path that users import them from."""

from airflow_managed_agents.exceptions import (
    BudgetExceeded,
    JournalUnavailable,
    ReplayError,
    ScriptError,
    UnknownCall,
    UnknownOutcome,
    WorkflowError,
)

__all__ = [
    "BudgetExceeded",
    "JournalUnavailable",
    "ReplayError",
    "ScriptError",
    "UnknownCall",
    "UnknownOutcome",
    "WorkflowError",
]
