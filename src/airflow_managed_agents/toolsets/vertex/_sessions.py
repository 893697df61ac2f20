"""The ADK session that holds a conversation."""

from typing import TYPE_CHECKING

from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.toolsets._http.stages import Stage
from airflow_managed_agents.toolsets._replies.frameworks.adk_errors import SESSION_IS_GONE
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.vertex._errors import lacks_the_method
from airflow_managed_agents.toolsets.vertex._replies import read_session, session_exists

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.vertex._client import EngineClient

_OPENING = Stage("This happened while opening a session. The prompt was not sent.", Reached.NO)
_CHECKING = Stage("This happened while looking up the conversation's session. The prompt was not sent.", Reached.NO)


def open_session(client: "EngineClient", call: AgentCall, user_id: str) -> str:
    # A query without a session opens one too, but its events never give the id that the next turn needs.
    with _OPENING, client.post("query", "async_create_session", {"user_id": user_id}, call) as reply:
        return read_session(reply)


def require_session(client: "EngineClient", call: AgentCall, user_id: str, session_id: str) -> None:
    """Google's ``AdkApp`` puts an empty session in the place of one that is gone, and no event shows that it did."""
    with _CHECKING:
        try:
            arguments = {"user_id": user_id, "session_id": session_id}
            with client.post("query", "async_get_session", arguments, call) as reply:
                if not session_exists(reply):
                    raise TerminalAgentError(SESSION_IS_GONE)
        except Exception as error:
            if not lacks_the_method(error):
                raise
            call.warnings.append("The agent has no async_get_session, so a session that is gone would not be noticed.")
