"""The three buckets, and the sorting that needs no knowledge of a vendor. Nothing here does I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from enum import Enum

from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError, ManagedAgentRejected
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai.exceptions import ModelRetry

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    TerminalAgentError,
    TransientAgentError,
)

__all__ = ["Bucket", "Failure", "Reached"]


class Bucket(Enum):
    """What can mend a failure: another prompt, only a person, or time."""

    REPHRASE = "rephrase"
    TERMINAL = "terminal"
    TRANSIENT = "transient"


@dataclass(frozen=True)
class Failure:
    """
    What a failed call means.

    :param reached: Whether the request got to the agent. Say ``NO`` only when that is certain: it allows an
        at-most-once call to be sent again.
    :param throttled: The vendor asks for a slower pace. A workflow waits that out if ``reached`` is ``NO``, or if
        the agent is replayable.
    :param retry_after: The seconds that the vendor asks to wait.
    :param agent_failed: A transient failure in which the agent itself crashed, which a script may catch.
    :param message: Text to show in place of the error's own: the reason and the agent's words for a failure
        that a script may catch, the cause and the likely fix for a terminal one.
    :param malformed: A terminal failure in which the agent's own code refused this request's body. The fault may be
        one row's, so ``give_up_after`` counts it.
    """

    bucket: Bucket
    reached: Reached = Reached.MAYBE
    throttled: bool = False
    retry_after: float | None = None
    agent_failed: bool = False
    message: str | None = None
    malformed: bool = False

    @property
    def is_outage(self) -> bool:
        return self.bucket is Bucket.TRANSIENT and not self.agent_failed


def classify_by_type(error: BaseException) -> Failure:
    """Sort an error by its type alone. One of an unknown type is transient and may have reached the agent."""
    ours = isinstance(error, AgentRejected | AgentFailed | TerminalAgentError | TransientAgentError)
    reached = getattr(error, "reached", Reached.MAYBE) if ours else Reached.MAYBE
    if isinstance(error, ModelRetry | ManagedAgentRejected):
        return Failure(Bucket.REPHRASE, reached)
    if isinstance(error, ManagedAgentInvocationError | AirflowFailException):
        return Failure(Bucket.TERMINAL, reached, malformed=ours and getattr(error, "malformed", False))
    if isinstance(error, TransientAgentError):
        return Failure(Bucket.TRANSIENT, reached, error.throttled, error.retry_after)
    return Failure(Bucket.TRANSIENT, reached, agent_failed=isinstance(error, AgentFailed))


def read_retry_after(headers: Mapping[str, str], now: datetime | None = None) -> float | None:
    """Return the seconds that a reply's headers ask to wait, or ``None`` if they ask nothing readable."""
    lowered = {name.lower(): value for name, value in headers.items()}
    for name, per_second in (("retry-after-ms", 1000), ("x-amz-retry-after", 1000), ("retry-after", 1)):
        try:
            seconds = float(lowered.get(name, "")) / per_second
        except ValueError:
            continue
        if math.isfinite(seconds):
            return max(seconds, 0.0)
    try:
        moment = parsedate_to_datetime(lowered.get("retry-after", ""))
    except ValueError:
        return None
    moment = moment.replace(tzinfo=moment.tzinfo or UTC)
    return max((moment - (now or datetime.now(UTC))).total_seconds(), 0.0)
