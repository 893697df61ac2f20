"""Choosing the cloud, and what a failure to sign in to it means."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module

import httpx
from airflow.sdk import Connection
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._http.tokens import TOKEN_OUTAGE
from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets.a2a._errors import excerpt

#: Returns the headers that authorise a request. Blocking, and thread-safe.
Sign = Callable[[httpx.Request], Mapping[str, str]]

#: By the start of a connection's type: the name of the module beside this one, and of the extra.
_CLOUDS = {"aws": "amazon", "azure": "azure", "google_cloud_platform": "google"}


def signer(conn_id: str, url: httpx.URL, audience: str | None) -> Sign:
    """Blocking. ``url`` is the agent's."""
    if url.scheme != "https" and url.host not in ("127.0.0.1", "::1", "localhost"):
        raise TerminalAgentError("With auth_conn_id the agent's URL must use https, or tokens would travel in clear.")
    try:
        connection = Connection.get(conn_id)
    except AirflowNotFoundException:
        raise TerminalAgentError(
            f"auth_conn_id {conn_id!r} does not exist, or its secrets backend cannot be reached. Create it in "
            "Airflow, or correct its id."
        ) from None
    cloud = next((name for kind, name in _CLOUDS.items() if (connection.conn_type or "").startswith(kind)), None)
    if cloud is None:
        raise TerminalAgentError(
            f"auth_conn_id {conn_id!r} has the type {connection.conn_type!r}. Give one of {', '.join(_CLOUDS)}."
        )
    try:
        module = import_module(f"{__package__}.{cloud}")
    except ImportError as error:
        raise TerminalAgentError(
            f"auth_conn_id {conn_id!r} needs the {cloud} extra ({error}). Install it with: "
            f"pip install 'airflow-provider-managed-agents[{cloud}]'"
        ) from error
    with _sorted_errors(conn_id):
        sign: Sign = module.signer(connection, url, audience)
    return _sorted_errors(conn_id)(sign)


@contextmanager
def _sorted_errors(conn_id: str) -> Iterator[None]:
    try:
        yield
    except TerminalAgentError:
        raise
    except Exception as error:
        words = f"auth_conn_id {conn_id!r} gave no credentials ({type(error).__name__}: {excerpt(error)})."
        if _may_pass(error):
            raise TransientAgentError(words, reached=Reached.NO) from error
        raise TerminalAgentError(f"{words} Check that connection, or the worker's own identity.") from error


def _may_pass(error: Exception) -> bool:
    if failure := classify_transport(error):
        return failure.is_outage
    reply = getattr(error, "response", None)
    aws_status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(reply, dict) else None
    status = aws_status or getattr(reply, "status_code", None) or getattr(error, "code", None)
    is_down = isinstance(status, int) and (status == 429 or status >= 500)
    return bool(is_down or getattr(error, "retryable", False) or TOKEN_OUTAGE.search(str(error)))
