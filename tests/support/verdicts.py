"""What a toolset makes of a failed call."""

import pytest

from airflow_managed_agents import AgentFailed, AgentRejected
from airflow_managed_agents.exceptions import TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets.failures import Bucket

OURS = (AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError)


def verdict(toolset, fail):
    """Return the error of ``fail()``, what it means in one word, and whether it reached the agent."""
    with pytest.raises(Exception) as raised:  # noqa: PT011
        fail()
    error, failure = raised.value, toolset.classify(raised.value)
    if isinstance(error, AgentRejected | AgentFailed):
        return error, str(error).partition(":")[0], failure.reached
    assert isinstance(error, TerminalAgentError) == (failure.bucket is Bucket.TERMINAL)
    return error, "throttle" if failure.throttled else failure.bucket.value, failure.reached
