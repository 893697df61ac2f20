"""Stopping a hosted agent's session, whose sandbox is billed until it goes idle."""

from typing import TYPE_CHECKING
from urllib.parse import quote

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._http.wire import CONNECT_SECONDS
from airflow_managed_agents.toolsets.call import AgentCall

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.foundry._client import FoundryClient

_FIXES = {
    403: "Give its identity the Foundry User role on the project.",
    404: "If the endpoint is a proxy, have it pass on POST .../endpoint/sessions/ID:stop.",
}


def stop_session(client: "FoundryClient", session: str) -> None:
    """Blocking. The session's files stay; only its sandbox goes."""
    try:
        with client.open("POST", f"sessions/{quote(session, safe='')}:stop", AgentCall(), silence=CONNECT_SECONDS):
            pass
    except Exception as error:
        status, said = getattr(error, "status_code", None), str(error).lower()
        if (status in (404, 410) and "session" in said) or (status == 409 and "session_already_stopped" in said):
            return
        if status in _FIXES:
            raise TerminalAgentError(f"{_FIXES[status]} {error}") from error
        raise
