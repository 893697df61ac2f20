"""Requests to one Agent Engine, signed with the credentials of the Google provider's hook."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
from airflow.sdk import Connection
from google.api_core.exceptions import from_http_status
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError, TransportError
from google.auth.transport.requests import Request

from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._http.connections import new_connection_for
from airflow_managed_agents.toolsets._http.session import pooled_session
from airflow_managed_agents.toolsets._http.tokens import Token, TokenCache
from airflow_managed_agents.toolsets._http.wire import CONNECT_SECONDS, silence_limit, watched
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.vertex._errors import read_error

_CHUNK_BYTES = 2**16
_MULTI_REGIONS = ("us", "eu")


class _MachineHook(GoogleBaseHook):
    """An empty connection is how the hook is told to use Application Default Credentials."""

    @classmethod
    def get_connection(cls, conn_id: str) -> Connection:
        return Connection(conn_id=conn_id, conn_type=cls.conn_type)


def load_credentials(conn_id: str | None, impersonation_chain: str | Sequence[str] | None) -> Credentials:
    # AgentEngineHook gets its credentials from this base class. What it adds is a gRPC client that cannot
    # call an ADK agent, and several seconds of imports.
    hook_type = _MachineHook if conn_id is None else GoogleBaseHook
    hook = hook_type(gcp_conn_id=conn_id or "", impersonation_chain=impersonation_chain)
    try:
        return hook.get_credentials()
    except (RefreshError, TransportError):
        raise
    except Exception as error:
        if getattr(error, "code", None) in (429, 500, 503, 504):  # The key is in Secret Manager, which is down.
            raise TransientAgentError(f"The key could not be fetched: {error}", reached=Reached.NO) from error
        raise TerminalAgentError(
            f"Google credentials could not be loaded ({type(error).__name__}: {error}). Check the "
            "connection's key, or the worker's Application Default Credentials if it has none."
        ) from error


def engine_url(project_id: str, location: str, agent_engine_id: str, api_endpoint: str | None) -> str:
    """Return the agent's address. Rendered values are checked, since they become a host and a path."""
    for name, value, pattern, example in (
        ("project_id", project_id, r"[a-z0-9][a-z0-9.:-]*", "my-project"),
        ("location", location, r"[a-z0-9][a-z0-9-]*", "us-central1"),
        ("agent_engine_id", agent_engine_id, r"[A-Za-z0-9_-]+", "1234567890"),
    ):
        if value is None or not re.fullmatch(pattern, str(value)):
            raise TerminalAgentError(f"{name} must look like {example!r}, not {value!r}.")
    if not api_endpoint:
        universe = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
        if location == "global" or not GoogleBaseHook.is_default_universe():
            api_endpoint = f"aiplatform.{universe}"
        elif location in _MULTI_REGIONS:
            api_endpoint = f"aiplatform.{location}.rep.{universe}"
        else:
            api_endpoint = f"{location}-aiplatform.{universe}"
    base = (api_endpoint if "://" in api_endpoint else f"https://{api_endpoint}").rstrip("/")
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", base):
        raise TerminalAgentError("api_endpoint must be a host or an https:// URL, with no login or query.")
    if base.startswith("http:") and urlsplit(base).hostname not in ("127.0.0.1", "::1", "localhost"):
        raise TerminalAgentError("api_endpoint must use https://, or the access token would travel in clear.")
    return f"{base}/v1/projects/{project_id}/locations/{location}/reasoningEngines/{agent_engine_id}"


class EngineClient:
    """Thread-safe. Unlike Google's ``AuthorizedSession``, it never sends a request again after a 401."""

    def __init__(self, url: str, credentials: Credentials, timeout: float | None) -> None:
        self._url = url
        self._credentials = credentials
        self._timeout = (CONNECT_SECONDS, silence_limit(timeout))
        self._token_request = Request()
        self._tokens = TokenCache(self._fetch_token)
        self._session = pooled_session()

    @contextmanager
    def post(
        self, verb: str, class_method: str, arguments: Mapping[str, object], call: AgentCall
    ) -> Iterator[Iterator[bytes]]:
        """Call one of the agent's methods and yield the reply's chunks, or raise Google's own exception."""
        headers = self._tokens.get().headers
        if call.abandoned:
            raise TransientAgentError("The call was abandoned.", reached=Reached.NO)
        with new_connection_for(call):
            response = self._session.post(
                f"{self._url}:{verb}",
                json={"class_method": class_method, "input": arguments},
                headers=headers,
                timeout=self._timeout,
                stream=True,
            )
        with response:
            chunks = response.iter_content(_CHUNK_BYTES)
            if response.status_code != 200:
                message = read_error(b"".join(watched(chunks, call))) or response.reason
                raise from_http_status(response.status_code, message, response=response)  # type: ignore[no-untyped-call]
            yield watched(chunks, call)

    def _fetch_token(self) -> Token:
        headers: dict[str, str] = {}
        request = partial(self._token_request, timeout=CONNECT_SECONDS)
        # This closes the session's connection, which would be dropped in the hour until the next token is due.
        with self._token_request.session:
            self._credentials.before_request(request, "POST", self._url, headers)  # type: ignore[no-untyped-call]
        return Token(self._credentials.token or "", headers)
