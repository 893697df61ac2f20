"""``AgentEngineToolset``: its arguments, and one call from request to answer."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets._replies.callables import check_callables, pick_answer
from airflow_managed_agents.toolsets._replies.frameworks.states import check_state
from airflow_managed_agents.toolsets._replies.shapes import Json
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import ManagedAgentRef
from airflow_managed_agents.toolsets.vendor import VendorToolset
from airflow_managed_agents.toolsets.vertex._arguments import adk_arguments, query_arguments
from airflow_managed_agents.toolsets.vertex._errors import classify_vertex
from airflow_managed_agents.toolsets.vertex._replies import (
    decode_events,
    decode_output,
    read_events,
    read_output,
    refuse_unseen_data,
)
from airflow_managed_agents.toolsets.vertex._sessions import open_session, require_session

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
    :param build_payload: Makes the method's arguments, a dict, from the :class:`AgentCall`. Without it, ``data``'s
        fields are further arguments and ``files`` are refused; an ADK agent gets both in its message.
    :param read_answer: Picks the answer from what the method returned, or from the list of an ADK agent's events.
        It is not called for a run that reports an error or has not finished.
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
        build_payload: Callable[[AgentCall], dict[str, Any]] | None = None,
        read_answer: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_callables(build_payload=build_payload, read_answer=read_answer)
        if input_key and build_payload:
            raise ValueError("input_key has no use beside build_payload, which names the method's arguments itself.")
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
        self.build_payload = build_payload
        self.read_answer = read_answer
        # ADK's runner refuses an argument that it does not know, and only its own methods are known to take parts.
        self.takes_data = build_payload is not None or not adk
        adks_own = class_method in (None, "async_stream_query", "stream_query") and input_key in (None, "message")
        self.takes_files = build_payload is not None or (adk and adks_own)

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

    def _payload(self, call: AgentCall) -> Json:
        if not self.adk:
            return query_arguments(call, self.build_payload, self.input_key or "input")
        user_id = "airflow" if self.user_id is None else str(self.user_id)
        return adk_arguments(call, self.build_payload, self.input_key or "message", user_id)

    async def _send(self, client: "EngineClient", call: AgentCall) -> Any:
        return await in_thread(self._stream_query if self.adk else self._query, client, call)

    def _query(self, client: "EngineClient", call: AgentCall) -> Any:
        with client.post("query", self.class_method or "query", self._payload(call), call) as reply:
            output = decode_output(reply)
        if self.build_payload is None:
            refuse_unseen_data(output, call)
        if self.read_answer is None:
            return read_output(output, call, self._output_fields)
        check_state(output, call, self._output_fields)
        return pick_answer(self.read_answer, output)

    def _stream_query(self, client: "EngineClient", call: AgentCall) -> Any:
        arguments = self._payload(call)
        if call.in_conversation:
            if call.handle:
                require_session(client, call, arguments["user_id"], call.handle)
            else:
                call.handle = open_session(client, call, arguments["user_id"])
            arguments["session_id"] = call.handle
        with client.post("streamQuery?alt=sse", self.class_method or "async_stream_query", arguments, call) as reply:
            if self.read_answer is None:
                return read_events(reply, call)
            events = decode_events(reply, call)
        return pick_answer(self.read_answer, events)
