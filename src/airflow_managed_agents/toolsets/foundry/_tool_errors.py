"""
What the failure of a prompt agent's tool means. Nothing here does I/O.

Foundry ends the run with ``tool_user_error`` for almost anything that a tool's server does wrong, and tells only in
words what that was. A script may catch a failure that one prompt caused, and none that every prompt would meet.
"""

import re

from airflow_managed_agents.exceptions import AgentFailed, TransientAgentError
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, throttled

TOOL_ERRORS = ("tool_user_error", "tool_server_error")

_STATUS = re.compile(r"\b(?:status(?:[ _]?code)?|code|success|HTTP|error|returned)\W{1,5}([45]\d\d)(?![\w-])", re.I)
_DOWN = re.compile(
    r"timed? ?out|service ?unavailable|bad ?gateway|internal ?server ?error|connection (was )?(refused|reset|closed)",
    re.IGNORECASE,
)
_NOT_SET_UP = re.compile(
    r"authentication failed|unauthorized|access token|enumerating tools|retrieving tool list", re.IGNORECASE
)


def tool_failure(code: str, words: str) -> Exception:
    """Return the error for a run that a tool ended. The agent was reached, and its other tools may have acted."""
    said, statuses = f"{words} ({code})", set(map(int, _STATUS.findall(words)))
    if 429 in statuses or is_throttle(words):
        return throttled(said)
    if code == "tool_server_error" or any(status >= 500 or status == 408 for status in statuses) or _DOWN.search(words):
        return TransientAgentError(f"One of the agent's tools is down: {said}")
    if statuses & {401, 403} or _NOT_SET_UP.search(words):
        return unusable(f"{said} The agent cannot use one of its tools. Check that tool's connection in Foundry.")
    return AgentFailed(f"crashed: one of the agent's tools failed: {said}")
