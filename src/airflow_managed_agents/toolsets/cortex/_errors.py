"""What Snowflake's HTTP errors mean. Nothing here does I/O."""

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._http.stages import Stage
from airflow_managed_agents.toolsets._http.transport import classify_http, classify_transport
from airflow_managed_agents.toolsets.failures import Failure, Reached, classify_by_type

#: The requests for a token and for a thread.
BEFORE_THE_RUN = Stage("This happened before the prompt was sent.", Reached.NO)

#: The codes for a token that has expired or is not valid, after which Snowflake's own SDK signs in again.
TOKEN_CODES = frozenset(
    {"390100", "390103", "390104", "390111", "390112", "390114", "390195", "390303", "390318"}
    | {"394400", "394401", "394402", "394407", "407002"}
)

_FIXES = {
    400: "Check the agent's definition, and that the role may use its tools. Where Snowflake "
    "has no background runs, set background=False.",
    401: "Check the connection's token, key or OAuth client, and the account's network policy. An expired "
    "programmatic access token must be replaced.",
    403: "Grant the role SNOWFLAKE.CORTEX_AGENT_USER, and USAGE on the agent and its tools. Without role=, that is "
    "the user's default role.",
    404: "Check the account, database, schema, agent_name and agent_version, and that the role may use them.",
}
_OTHER_FIX = "Check the connection's account and host."


class TokenRefused(TerminalAgentError):
    """The request was turned away before any work began, so it may be sent again with another token."""

    def __init__(self, said: str) -> None:
        super().__init__(f"{said.rstrip('.')}. {_FIXES[401]}")


def status_of(error: BaseException) -> int | None:
    """The status of a ``requests.HTTPError``."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None


def classify_error(error: BaseException) -> Failure:
    """Sort any error of a call to a Cortex agent."""
    if hasattr(error, "reached"):  # This provider's own errors have been sorted already, whatever caused them.
        return classify_by_type(error)
    if status := status_of(error):
        advice = f"{str(error).rstrip('.')}. {_FIXES.get(status, _OTHER_FIX)}"
        return classify_http(status, error.response.headers, str(error), advice=advice)  # type: ignore[attr-defined]
    return classify_transport(error) or classify_by_type(error)
