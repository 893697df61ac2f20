"""``AgentEngineToolset``: its arguments, and one call from request to answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import ManagedAgentRef
from airflow_managed_agents.toolsets.vendor import VendorToolset
from airflow_managed_agents.toolsets.vertex._errors import OPENING_SESSION, classify_vertex
from airflow_managed_agents.toolsets.vertex._replies import read_events, read_output, read_session

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.vertex._client import EngineClient


class AgentEngineToolset(VendorToolset["EngineClient"]):
    """
    An agent deployed to Vertex AI Agent Engine, called over REST with a Google Cloud connection.

    Agent Engine gives a query no run id, so a call in flight can be neither re-attached nor cancelled.

    :param project_id: The Google Cloud project (templated).
    :param location: The agent's region (templated).
    :param agent_engine_id: The last part of the agent's resource name (templated).
    :param adk: The agent was built with Google's Agent Development Kit. Only those hold conversations.
    :param class_method: The agent's method. By default ``query``, or ``async_stream_query`` with ``adk``.
    :param input_key: The method's argument for the prompt. By default ``input``, or ``message`` with ``adk``.
    :param user_id: Whose sessions and memories an ADK agent uses (templated).
    :param api_endpoint: A host or URL to call in place of the region's public one, such as a Private Service
        Connect endpoint (templated).
    :param gcp_conn_id: The connection (templated). ``None`` uses Application Default Credentials.
    :param impersonation_chain: A service account to impersonate, or a chain that ends in one (templated).
    """

    extra = "google"
    conn_name_attr = "gcp_conn_id"
    _classify = staticmethod(classify_vertex)
    default_timeout = 600.0
    agent_template_fields: Sequence[str] = (
        "project_id",
        "location",
        "agent_engine_id",
        "user_id",
        "api_endpoint",
        "gcp_conn_id",
        "impersonation_chain",
    )

    def __init__(
        self,
        *,
        project_id: str,
        location: str,
        agent_engine_id: str,
        adk: bool = False,
        class_method: str | None = None,
        input_key: str | None = None,
        user_id: str | None = None,
        api_endpoint: str | None = None,
        gcp_conn_id: str | None = "google_cloud_default",
        impersonation_chain: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not adk and (self.shared or user_id is not None):
            raise ValueError("shared and user_id need adk=True: only an ADK agent has sessions.")
        self.project_id = project_id
        self.location = location
        self.agent_engine_id = agent_engine_id
        self.adk = self.holds_conversations = adk
        self.class_method = class_method
        self.input_key = input_key
        self.user_id = user_id
        self.api_endpoint = api_endpoint
        self.gcp_conn_id = gcp_conn_id
        self.impersonation_chain = impersonation_chain

    @property
    def agent_ref(self) -> ManagedAgentRef:
        name = f"projects/{self.project_id}/locations/{self.location}/reasoningEngines/{self.agent_engine_id}"
        # Another method gives other answers, and another user has other sessions.
        chosen = {key: value for key in ("class_method", "user_id") if (value := getattr(self, key))}
        return ManagedAgentRef("gcp.vertex_agent_engine", f"{name}?{urlencode(chosen)}".rstrip("?"))

    def _connect(self) -> "EngineClient":
        from airflow_managed_agents.toolsets.vertex._client import EngineClient, engine_url, load_credentials

        url = engine_url(self.project_id, self.location, self.agent_engine_id, self.api_endpoint)
        return EngineClient(url, load_credentials(self.gcp_conn_id, self.impersonation_chain), self.timeout)

    async def _send(self, client: "EngineClient", call: AgentCall) -> Any:
        return await in_thread(self._stream_query if self.adk else self._query, client, call)

    def _query(self, client: "EngineClient", call: AgentCall) -> Any:
        arguments = {self.input_key or "input": call.prompt}
        with client.post("query", self.class_method or "query", arguments, call) as reply:
            return read_output(reply)

    def _stream_query(self, client: "EngineClient", call: AgentCall) -> Any:
        user = {"user_id": "airflow" if self.user_id is None else str(self.user_id)}
        arguments = {self.input_key or "message": call.prompt, **user}
        if call.in_conversation:
            call.handle = arguments["session_id"] = call.handle or self._open_session(client, user, call)
        method = self.class_method or "async_stream_query"
        with client.post("streamQuery?alt=sse", method, arguments, call) as reply:
            return read_events(reply, call)

    def _open_session(self, client: "EngineClient", user: dict[str, str], call: AgentCall) -> str:
        # A query without a session opens one too, but its events never give the id that the next turn needs.
        with OPENING_SESSION, client.post("query", "async_create_session", user, call) as reply:
            return read_session(reply)
