"""
The sessions of an A2A agent on Amazon Bedrock AgentCore Runtime. Nothing here does I/O.

Each session is a machine of its own, with the tasks and contexts in its memory. A request that names no session
gets a new one, where they do not exist.
"""

import re
import uuid
from typing import TYPE_CHECKING

from airflow_managed_agents.toolsets.call import AgentCall

if TYPE_CHECKING:
    import httpx

SESSION_HEADER = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
#: After this long AgentCore ends an idle session, unless the runtime is set up otherwise.
IDLE_SECONDS = 900.0

_SESSION_ID = r"[A-Za-z0-9_-]{1,256}"
_RUN_ID = re.compile(rf"(.+) in session ({_SESSION_ID})", re.DOTALL)


def stop_url(url: str) -> str | None:
    """Return where a session is stopped, or ``None`` if this is not the address of a runtime."""
    runtime = re.fullmatch(r"(.*/runtimes/[^/]+)/invocations/?", url)
    return f"{runtime[1]}/stopruntimesession" if runtime and "bedrock-agentcore" in runtime[1] else None


def split_run_id(run_id: str) -> tuple[str, str]:
    """Return the task's id and its session's, which is empty for an agent that is hosted elsewhere."""
    match = _RUN_ID.fullmatch(run_id)
    return (match[1], match[2]) if match else (run_id, "")


class Session:
    """
    Keeps one call's requests in one session.

    :param session_id: That of an earlier turn or try.
    :param on_runtime: Whether the address is known to be a runtime's. The session is then named before the first
        request, so that it can be stopped even if no reply comes. Behind a proxy, the first reply names it.
    """

    def __init__(self, call: AgentCall, session_id: str = "", *, on_runtime: bool = False) -> None:
        self._call = call
        self.id = session_id or (f"airflow-{uuid.uuid4().hex}" if on_runtime else "")
        if on_runtime:
            call.session = self.id

    def run_id(self, task_id: str) -> str:
        return f"{task_id} in session {self.id}" if self.id else task_id

    async def name_in(self, request: "httpx.Request") -> None:
        if self.id:
            request.headers.setdefault(SESSION_HEADER, self.id)

    async def learn_from(self, response: "httpx.Response") -> None:
        # A header that the request had is ours already, or the connection's, whose session is the user's affair.
        named = response.headers.get(SESSION_HEADER, "")
        if SESSION_HEADER not in response.request.headers and re.fullmatch(_SESSION_ID, named):
            self.id = named
        if response.is_error:
            self._call.request_id = self._call.request_id or response.headers.get("x-amzn-requestid")
