"""Why a run ends, other than an agent's own error."""

from typing import TYPE_CHECKING

from airflow.sdk.exceptions import AirflowFailException

if TYPE_CHECKING:
    from airflow_managed_agents.workflow.script import Script

__all__ = [
    "BudgetExceeded",
    "JournalUnavailable",
    "ReplayError",
    "ScriptError",
    "UnknownOutcome",
    "WorkflowError",
]


class WorkflowError(AirflowFailException):
    """The workflow cannot run as it stands, so the task fails with no retry."""


class ScriptError(WorkflowError):
    """The script is wrong, or raised. ``line`` counts from the script's own first line."""

    #: For an error about one place in a script: that script, and the message without the place.
    script: "Script | None" = None
    problem = ""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class BudgetExceeded(WorkflowError):
    """The script asked for more than ``max_calls`` or ``max_tokens`` allows."""


class UnknownOutcome(WorkflowError):
    """An at-most-once call may or may not have had its effect. A person must settle it."""


class ReplayError(WorkflowError):
    """The journal and the script no longer agree well enough to rule out a repeated side effect."""


class JournalUnavailable(RuntimeError):
    """The journal could not be read or written. Airflow retries the task."""


class Paused(BaseException):
    """Ends a run that has neither succeeded nor failed, and goes on when a person has answered."""
