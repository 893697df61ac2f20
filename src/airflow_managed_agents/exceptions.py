"""How a call fails, and why else a run ends. The type says whether rephrasing or retrying can help."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai.exceptions import ModelRetry

__all__ = ["AgentFailed", "AgentRejected", "Reached", "RunLost", "TerminalAgentError", "TransientAgentError"]

_REASONS = ("content_filter:", "too_long:", "bad_output:", "needs_input:", "crashed:", "timeout:", "gave_up:", "other:")


class Reached(Enum):
    """Whether a failed request got as far as the agent, which may then have acted on it."""

    NO = "no"
    MAYBE = "maybe"
    YES = "yes"


def with_reason(message: str) -> str:
    """Return ``message`` starting with one of the fixed reasons that scripts test for."""
    return message if message.startswith(_REASONS) else f"other: {message}"


class _Catchable:
    @property
    def reason(self) -> str:
        """The word that its text starts with, such as ``"content_filter"``."""
        return str(self).partition(":")[0]


class AgentRejected(_Catchable, ModelRetry):
    """
    The agent refused this prompt, and another wording might pass. A script can catch it.

    The text starts with ``content_filter:``, ``too_long:``, ``bad_output:``, ``needs_input:`` or ``other:``.
    """

    def __init__(self, message: str, *, reached: Reached = Reached.YES) -> None:
        super().__init__(with_reason(message))
        self.reached = reached


class AgentFailed(_Catchable, RuntimeError):
    """
    The agent crashed or ran out of time, or the call was given up. A script can catch it; uncaught, the task retries.

    The text starts with ``crashed:``, ``timeout:``, ``gave_up:`` or ``other:``.
    """

    def __init__(self, message: str, *, reached: Reached = Reached.YES) -> None:
        super().__init__(with_reason(message))
        self.reached = reached


class TerminalAgentError(ManagedAgentInvocationError, AirflowFailException):
    """No retry can help: bad credentials, no such agent, a reply that cannot be read. See ``Failure``."""

    def __init__(self, message: str, *, reached: Reached = Reached.NO, malformed: bool = False) -> None:
        super().__init__(message)
        self.reached, self.malformed = reached, malformed


class TransientAgentError(RuntimeError):
    """An outage for which the vendor's SDK has no exception, such as a stream that was cut off. See ``Failure``."""

    throttled = False
    retry_after: float | None = None

    def __init__(
        self, message: str, *, reached: Reached = Reached.YES, throttled: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.reached, self.throttled, self.retry_after = reached, throttled, retry_after


class RunLost(Exception):
    """Raised by ``reattach``: the remote run is gone, failed or was cancelled, so it has no answer."""


class WorkflowError(AirflowFailException):
    """The workflow cannot run as it stands, so the task fails with no retry."""


class ScriptError(WorkflowError):
    """The script is wrong, or raised. ``line`` counts from the script's own first line."""

    #: For an error about one place in a script: that ``Script``, and the message without the place.
    script: Any = None
    problem = ""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class BudgetExceeded(WorkflowError):
    """The script asked for more than ``max_calls`` or ``max_tokens`` allows."""


@dataclass(frozen=True, kw_only=True)
class UnknownCall:
    """
    A call that waits to be settled. Its ``repr`` leaves out what may be private.

    :param call: Its identity, which ``managed-agents settle --call`` takes.
    :param settle_command: That command for this call, less ``--answer``, ``--resend`` or ``--fail``.
    """

    call: str
    number: int
    tool: str
    line: int | None
    settle_command: str
    key: str | None = field(repr=False)
    arguments: dict[str, Any] | None = field(repr=False)
    reason: str = field(repr=False)


class UnknownOutcome(WorkflowError):
    """An at-most-once call may or may not have had its effect. A person must settle each of ``calls``."""

    def __init__(self, *args: object, calls: Sequence[UnknownCall] = ()) -> None:
        super().__init__(*args)
        self.calls = tuple(calls)


class ReplayError(WorkflowError):
    """The journal and the script no longer agree well enough to rule out a repeated side effect."""


class JournalUnavailable(RuntimeError):
    """The journal could not be read or written. Airflow retries the task."""
