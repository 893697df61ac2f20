"""Single requests to one Foundry agent's endpoint. This module loads the SDK, so import it on first use."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import NamedTuple
from urllib.parse import quote, urlencode

from airflow.providers.microsoft.azure.hooks.ai_agents import AzureAIAgentsHook
from airflow.providers.microsoft.azure.utils import get_field
from airflow.sdk import Connection
from azure.ai.projects import AIProjectClient
from azure.core.credentials import TokenCredential
from azure.core.exceptions import HttpResponseError
from azure.core.pipeline.policies import RequestIdPolicy, UserAgentPolicy
from azure.core.pipeline.transport import RequestsTransport
from azure.core.rest import HttpRequest
from azure.identity import get_bearer_token_provider

from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._http.connections import new_connection_for
from airflow_managed_agents.toolsets._http.session import pooled_session
from airflow_managed_agents.toolsets._http.tokens import Token, TokenCache
from airflow_managed_agents.toolsets._http.wire import CONNECT_SECONDS, watched
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.foundry._identity import token_scope

# Escapes and envelopes make a reply larger than its answer.
_REPLY_BYTES = 2 * MAX_ANSWER_BYTES
_REQUEST_IDS = ("apim-request-id", "x-request-id", "x-agent-invocation-id")
_QUOTA_FIX = "Idle sessions count against this quota too. Set end_sessions=True, or lower max_concurrency."


class Reply(NamedTuple):
    status: int
    content_type: str
    session_id: str | None
    chunks: Iterator[bytes]


class _Hook(AzureAIAgentsHook):
    def resolve(self, conn_id: str | None) -> tuple[str, TokenCredential, str | None]:
        """Return the project endpoint, the credential and the cloud. ``get_conn`` has no way to set a transport."""
        blank = Connection(conn_id="", conn_type=self.conn_type)
        connection = blank if conn_id is None else self.get_connection(conn_id)
        cloud = get_field(
            conn_id=self.conn_id,
            conn_type=self.conn_type,
            extras=connection.extra_dejson,
            field_name="cloud_environment",
        )
        return self._get_endpoint(connection), self._get_credential(connection), cloud


class FoundryClient:
    """Thread-safe. Both protocols go through the project client's pipeline, so they fail the same way."""

    def __init__(
        self, agent_name: str, conn_id: str | None, endpoint: str | None, api_version: str, user: Mapping[str, str]
    ) -> None:
        if not (isinstance(agent_name, str) and agent_name.strip(". ")):
            raise TerminalAgentError(f"agent_name is {agent_name!r}. Give the name of a deployed agent.")
        try:
            endpoint, credential, cloud = _Hook(conn_id or "", endpoint, api_version).resolve(conn_id)
            scope = token_scope(endpoint, cloud)
        except ValueError as error:
            raise TerminalAgentError(str(error)) from error
        if not endpoint.lower().startswith("https://"):
            raise TerminalAgentError(
                "The project endpoint must look like https://RESOURCE.services.ai.azure.com/api/projects/NAME."
            )
        bearer = get_bearer_token_provider(credential, scope)
        self._tokens = TokenCache(lambda: Token(secret := bearer(), {"Authorization": f"Bearer {secret}"}))
        self._project = AIProjectClient(
            endpoint,
            credential,
            allow_preview=True,
            # The SDK's default policies are left out: three of them resend a request, and one logs its headers.
            policies=[RequestIdPolicy(), UserAgentPolicy(sdk_moniker="airflow-provider-managed-agents")],
            transport=RequestsTransport(session=pooled_session(), connection_data_block_size=2**16),
        )
        name = quote(agent_name, safe="")
        self.endpoint = endpoint
        #: Whether a reply has named a session, which only a hosted agent has.
        self.is_hosted = False
        self._base = f"{endpoint}/agents/{name}/endpoint"
        self._api_version = api_version
        self._headers = {"Content-Type": "application/json", **user}
        # Agents of a kind that is in preview need an opt-in, whose value changes with the SDK's version.
        with self._project.get_openai_client(agent_name=name) as openai:
            if isinstance(features := openai.default_headers.get("Foundry-Features"), str):
                self._headers["Foundry-Features"] = features

    def note_session(self, call: AgentCall, session: object) -> None:
        """Take down the session that a reply names, if it names one."""
        if isinstance(session, str) and session:
            call.session, self.is_hosted = session, True

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        call: AgentCall,
        *,
        silence: float | None,
        body: bytes | None = None,
        session_id: str | None = None,
        outlive: bool = False,
    ) -> Iterator[Reply]:
        """
        Send one request and yield its reply, unread. Blocking.

        :param silence: The seconds for which the server may send nothing.
        :param outlive: Whether the reply can still be read once the call is abandoned.
        """
        query = {"api-version": self._api_version} | ({"agent_session_id": session_id} if session_id else {})
        headers = {**self._headers, **self._tokens.get().headers}
        if call.abandoned:
            raise TransientAgentError("The call was abandoned before it was sent.", reached=Reached.NO)
        request = HttpRequest(method, f"{self._base}/{path}?{urlencode(query)}", headers=headers, content=body)
        with new_connection_for(call) if method == "POST" else nullcontext():
            sent = self._project.send_request(
                request, stream=True, connection_timeout=CONNECT_SECONDS, read_timeout=silence
            )
        with closing(sent) as response:
            if method == "POST" or call.request_id is None:  # A poll's id says nothing about the run.
                call.request_id = next(filter(None, map(response.headers.get, _REQUEST_IDS)), None)
            self.note_session(call, session := response.headers.get("x-agent-session-id"))
            if response.status_code >= 300:
                said, error = response.read(), HttpResponseError(response=response)
                if b"session_quota_exceeded" in said:
                    error.add_note(_QUOTA_FIX)
                raise error
            yield Reply(
                response.status_code,
                response.content_type or "",
                session,
                watched(response.iter_bytes(), AgentCall() if outlive else call, _REPLY_BYTES),
            )
